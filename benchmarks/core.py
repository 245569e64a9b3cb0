"""Times the compiler and the engine through the Python API, with its default settings."""

import numpy as np
from limits import report_measurements, time_call

import fedexp as fx

CLIENT_COUNT, CHAIN_LENGTH = 100_000, 1000
AT_CLIENTS = fx.FederatedType(np.float32, fx.CLIENTS)


def run_map_chain(placement):
    """Traces, compiles and runs a chain of `CHAIN_LENGTH` maps at `placement`."""
    increment = fx.tf_computation(lambda x: x + 1, np.float32)

    def apply_maps(value):
        for _ in range(CHAIN_LENGTH):
            value = fx.federated_map(increment, value)
        return value

    computation = fx.federated_computation(apply_maps, fx.FederatedType(np.float32, placement))
    result = computation([0.0, 0.0] if placement is fx.CLIENTS else 0.0)
    assert np.all(np.equal(result, CHAIN_LENGTH))


def measure_over_clients(name, function, expected, limit):
    values, computation = [1.0] * CLIENT_COUNT, fx.federated_computation(function, AT_CLIENTS)
    for call in ("first call", "second call"):
        seconds, result = time_call(lambda: computation(values))
        assert result == expected
        yield f"{name} over {CLIENT_COUNT:,} clients, {call}", seconds, limit


def measure_all():
    fx.tf_computation(lambda: 0)()  # starts TensorFlow
    yield from measure_over_clients("`federated_sum`", fx.federated_sum, CLIENT_COUNT, 0.2)
    yield from measure_over_clients(
        "a map and a sum",
        lambda values: fx.federated_sum(fx.federated_map(lambda x: 2 * x, values)),
        2 * CLIENT_COUNT,
        1,
    )
    for placement in (fx.CLIENTS, fx.SERVER):
        name = f"a chain of {CHAIN_LENGTH:,} maps at {placement}: trace, compile and first call"
        yield name, time_call(lambda placement=placement: run_map_chain(placement))[0], 2


if __name__ == "__main__":
    report_measurements(measure_all())
