"""The asynchronous executor protocol, on each implementation."""

import asyncio
from functools import cache, wraps

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, define_federated, define_local

import fedexp as fx
from fedexp import parse_type
from fedexp.core.intrinsics.signatures import INTRINSICS, BoundIntrinsic, Intrinsic
from fedexp.core.tracing.tracer import Value
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.runtime.async_executor import EngineExecutor
from fedexp.runtime.reference.eager import EagerExecutor
from fedexp.runtime.reference.federating import FederatingExecutor
from fedexp.runtime.reference.resolving import ResolvingExecutor

AT_CLIENTS = [10.0, 11.0, 12.0], "{float32}@CLIENTS"
ALL_EQUAL, AT_SERVER, UNPLACED = (
    (10.0, "float32@CLIENTS"),
    (10.0, "float32@SERVER"),
    (10.0, "float32"),
)
IDENTITY, ADD = (
    define_local("float32", lambda x: x),
    define_local("<float32,float32>", lambda x, y: x + y),
)
CONSTANT, RANDOM = fx.tf_computation(lambda: 10.0), fx.tf_computation(lambda: tf.random.normal(()))
EMPTY = fx.tf_computation(lambda: ())
NAMED_STRUCT = fx.tf_computation(lambda: {"a": 10.0, "b": 10.0, "c": 10.0})
LAMBDA_EMPTY, LAMBDA_ID = (
    fx.federated_computation(lambda: ()),
    define_federated("float32", lambda x: x),
)
BOUND_INTRINSIC = INTRINSICS["federated_eval_at_server"].bind_type(
    parse_type("(( -> float32) -> float32@SERVER)")
)
SELECT_OPERANDS = (
    ([[0, 1, 2]] * 3, "{int32[3]}@CLIENTS"),
    (2, "int32@SERVER"),
    ("abc", "string@SERVER"),
    define_local("<string,int32>", lambda x: x),
)
INTRINSIC_CASES = {
    "aggregate": ((AT_CLIENTS, UNPLACED, ADD, ADD, IDENTITY), AT_SERVER[1], 43.0),
    "apply": ((IDENTITY, AT_SERVER), AT_SERVER[1], 10.0),
    "broadcast": ((AT_SERVER,), ALL_EQUAL[1], 10.0),
    "eval_at_clients": ((CONSTANT,), AT_CLIENTS[1], [10.0] * 3),
    "eval_at_server": ((CONSTANT,), AT_SERVER[1], 10.0),
    "map": ((IDENTITY, AT_CLIENTS), AT_CLIENTS[1], AT_CLIENTS[0]),
    "map_all_equal": ((IDENTITY, ALL_EQUAL), ALL_EQUAL[1], 10.0),
    "sum": ((AT_CLIENTS,), AT_SERVER[1], 33.0),
    "mean": ((AT_CLIENTS,), AT_SERVER[1], 11.0),
    "weighted_mean": ((AT_CLIENTS, AT_CLIENTS), AT_SERVER[1], np.float32(365) / np.float32(33)),
    "value_at_clients": ((UNPLACED,), ALL_EQUAL[1], 10.0),
    "value_at_server": ((UNPLACED,), AT_SERVER[1], 10.0),
    "zip_at_clients": (
        (AT_CLIENTS, AT_CLIENTS),
        "{<float32,float32>}@CLIENTS",
        [(x, x) for x in AT_CLIENTS[0]],
    ),
    "zip_at_server": ((AT_SERVER, AT_SERVER), "<float32,float32>@SERVER", (10.0, 10.0)),
    "select": (SELECT_OPERANDS, "{<string,int32>*}@CLIENTS", [[("abc", k) for k in range(3)]] * 3),
}
# A selection, a call and a struct operation, which create_value must reject.
IR_NODES = [
    *define_federated(
        "<float32>@SERVER", lambda x: fx.federated_map(IDENTITY, x[0])
    ).program.operations
]
IR_NODES += [
    fx.federated_computation(
        lambda: fx.federated_value((CONSTANT(), 1), fx.SERVER)
    ).program.operations[2]
]


def run_async(test):
    @wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run_test


def create_federating_executor(server=True, **settings):
    def create_child():
        return ResolvingExecutor(EagerExecutor())

    clients = [create_child() for _ in range(3)]
    return FederatingExecutor(
        clients, create_child() if server else None, create_child(), **settings
    )


@pytest.fixture(params=["bare", "reference", "local", "tree executor.fanout=2"])
def executor(request):
    instance = (
        create_federating_executor()
        if request.param == "bare"
        else build_runtime(request.param).executor(3)
    )
    yield instance
    instance.close()


@cache
def build_runtime(option):
    return compose_config(f"executor={option}".split())["executor"].build()


def get_fixture_type(fixture):
    if fixture is fx.SERVER:
        return fx.PlacementType()
    return parse_type(fixture[1]) if isinstance(fixture, tuple) else fixture.type_signature


def embed_fixture(executor, fixture):
    value = fixture[0] if isinstance(fixture, tuple) else fixture
    return executor.create_value(value, get_fixture_type(fixture))


def build_signature(operands, result):
    types = list(map(get_fixture_type, operands))
    return fx.FunctionType(types[0] if len(types) == 1 else types, parse_type(result))


def get_intrinsic_and_type(name):
    return INTRINSICS[f"federated_{name}"], build_signature(*INTRINSIC_CASES[name][:2])


async def call_intrinsic(executor, uri, operands, result):
    function = await executor.create_value(INTRINSICS[uri], build_signature(operands, result))
    members = [await embed_fixture(executor, operand) for operand in operands]
    argument = members[0] if len(members) == 1 else await executor.create_struct(members)
    returned = await executor.create_call(function, argument)
    assert str(returned.type_signature) == result
    return await returned.compute()


@pytest.mark.parametrize("name", INTRINSIC_CASES)
@run_async
async def test_create_call_with_intrinsic_returns_expected_value(executor, name):
    operands, result, expected = INTRINSIC_CASES[name]
    if name == "aggregate" and isinstance(executor, EngineExecutor):
        # The engine matches the reference only if zero is the identity of merge.
        operands, expected = (AT_CLIENTS, (0.0, "float32"), ADD, ADD, IDENTITY), 33.0
    assert_same(await call_intrinsic(executor, f"federated_{name}", operands, result), expected)


@run_async
async def test_create_call_with_sequence_intrinsic_or_computation_returns_expected_value(executor):
    assert (
        len(
            set(
                await call_intrinsic(executor, "federated_eval_at_clients", [RANDOM], AT_CLIENTS[1])
            )
        )
        == 3
    )
    assert (
        await call_intrinsic(executor, "federated_map", [LAMBDA_ID, AT_CLIENTS], AT_CLIENTS[1])
        == AT_CLIENTS[0]
    )
    assert await call_intrinsic(executor, "sequence_sum", [([1, 2], "int32*")], "int32") == 3
    readings = [1.0, 2.0], "float32*"
    assert await call_intrinsic(executor, "sequence_map", [IDENTITY, readings], "float32*") == [
        1,
        2,
    ]
    assert (
        await call_intrinsic(executor, "sequence_reduce", [readings, UNPLACED, ADD], "float32")
        == 13
    )
    for function, argument, expected in (
        (BOUND_INTRINSIC, [CONSTANT], 10.0),
        (IDENTITY, [UNPLACED], 10.0),
        (EMPTY, [], ()),
    ):
        embedded = [await embed_fixture(executor, fixture) for fixture in (function, *argument)]
        assert await (await executor.create_call(*embedded)).compute() == expected


@run_async
async def test_federated_aggregate_with_fanout_adds_zero_once_per_group():
    assert (
        await call_intrinsic(
            create_federating_executor(max_fanout=2),
            "federated_aggregate",
            *INTRINSIC_CASES["aggregate"][:2],
        )
        == 53.0
    )
    with pytest.raises(ValueError, match="at least 2"):
        create_federating_executor(max_fanout=1)


@run_async
async def test_create_call_with_invalid_operand_raises(executor):
    text = await executor.create_value("string", tf.string)
    function, number = (
        await embed_fixture(executor, IDENTITY),
        await embed_fixture(executor, UNPLACED),
    )
    for unembedded in (
        (IDENTITY, number),
        (function, 10.0),
        (function, await embed_fixture(create_federating_executor(), UNPLACED)),
    ):
        with pytest.raises(TypeError):
            await executor.create_call(*unembedded)
    functions = [
        await embed_fixture(executor, f) for f in (BOUND_INTRINSIC, LAMBDA_ID, IDENTITY, UNPLACED)
    ]
    for function in functions + [
        await executor.create_value(*get_intrinsic_and_type(name)) for name in INTRINSIC_CASES
    ]:
        with pytest.raises(TypeError):
            await executor.create_call(function, text)
    for fixture in (AT_CLIENTS, ALL_EQUAL, AT_SERVER, UNPLACED):
        with pytest.raises(ValueError, match="cannot be called"):
            await executor.create_call(await embed_fixture(executor, fixture))


@run_async
async def test_create_call_with_federated_computation_requires_resolving_executor():
    federating = create_federating_executor()
    with pytest.raises(ValueError, match="ResolvingExecutor"):
        await federating.create_call(await embed_fixture(federating, LAMBDA_EMPTY))
    resolving = ResolvingExecutor(federating)
    assert (
        await (await resolving.create_call(await embed_fixture(resolving, LAMBDA_EMPTY))).compute()
        == ()
    )


@run_async
async def test_secure_intrinsic_runs_except_on_bare_federating_executor(executor):
    summed = ([10, 11, 12], "{int32}@CLIENTS"), (10, "int32")
    for uri, (operands, result, expected) in (
        ("federated_secure_sum_bitwidth", (summed, "int32@SERVER", 33)),
        ("federated_secure_select", INTRINSIC_CASES["select"]),
    ):
        if isinstance(executor, FederatingExecutor):
            with pytest.raises(NotImplementedError):
                await call_intrinsic(executor, uri, operands, result)
        else:
            assert await call_intrinsic(executor, uri, operands, result) == expected


@run_async
async def test_unimplemented_intrinsic_raises_on_call_and_selection(executor, monkeypatch):
    for uri in ("test_intrinsic", "generic_zero"):
        monkeypatch.setitem(INTRINSICS, uri, Intrinsic(uri, parse_type("T")))
    unimplemented = await executor.create_value(
        INTRINSICS["test_intrinsic"].bind_type(parse_type("int32"))
    )
    with pytest.raises(NotImplementedError):
        await executor.create_call(unimplemented)
    zero = await executor.create_value(INTRINSICS["generic_zero"], [np.int32] * 3)
    with pytest.raises(ValueError, match="no members"):
        await executor.create_selection(zero, 0)


@run_async
async def test_create_value_validates_value_against_type(executor):
    for fixture in (fx.SERVER, BOUND_INTRINSIC, LAMBDA_EMPTY, EMPTY):
        assert (await executor.create_value(fixture)).type_signature == get_fixture_type(fixture)
    for fixture in (
        fx.SERVER,
        BOUND_INTRINSIC,
        LAMBDA_EMPTY,
        EMPTY,
        AT_CLIENTS,
        ALL_EQUAL,
        AT_SERVER,
        UNPLACED,
    ):
        assert (await embed_fixture(executor, fixture)).type_signature == get_fixture_type(fixture)
    untyped = [AT_CLIENTS[0], UNPLACED[0], INTRINSICS["federated_sum"]]
    for value in untyped:
        with pytest.raises(TypeError):
            await executor.create_value(value)
    for value in (*untyped, fx.SERVER, BOUND_INTRINSIC, LAMBDA_EMPTY, EMPTY, *IR_NODES):
        with pytest.raises(TypeError):
            await executor.create_value(value, tf.string)
    reference = Value(IR_NODES[0].result.type, IR_NODES[0].result)
    for node in (*IR_NODES, reference, BoundIntrinsic("unregistered", parse_type("int32"))):
        with pytest.raises(ValueError, match=r"IR node|no intrinsic"):
            await executor.create_value(node)
    with pytest.raises(ValueError, match="3 clients"):
        await embed_fixture(executor, ([10, 20], "{int32}@CLIENTS"))
    for fixture in (([10, 10, 10], "int32@CLIENTS"), (10, "{int32}@CLIENTS")):
        with pytest.raises(TypeError):
            await embed_fixture(executor, fixture)


@run_async
async def test_create_value_at_server_without_server_raises_value_error():
    with pytest.raises(ValueError, match="no server"):
        await embed_fixture(create_federating_executor(server=False), AT_SERVER)


@pytest.mark.parametrize(
    "concrete",
    [
        "({float32}@CLIENTS -> int32@SERVER)",
        "(float32@CLIENTS -> float32@SERVER)",
        "({float32}@CLIENTS -> float32@CLIENTS)",
        "({T}@CLIENTS -> T@SERVER)",
    ],
)
def test_bind_type_with_mismatched_signature_raises_type_error(concrete):
    with pytest.raises(TypeError, match="does not fit"):
        INTRINSICS["federated_sum"].bind_type(parse_type(concrete))


@run_async
async def test_create_struct_accepts_only_embedded_values(executor):
    values = [
        (await embed_fixture(executor, fixture), fixture[0])
        for fixture in (AT_CLIENTS, ALL_EQUAL, AT_SERVER, UNPLACED)
    ]
    values.append((await executor.create_call(await embed_fixture(executor, CONSTANT)), 10.0))
    values.append((await embed_fixture(executor, fx.SERVER), fx.SERVER))
    for value, expected in values:
        struct = await executor.create_struct([value] * 3)
        assert struct.type_signature == fx.StructType([value.type_signature] * 3)
        assert await struct.compute() == [expected] * 3
    with pytest.raises(TypeError):
        await executor.create_struct([10.0, 10.0])


@run_async
async def test_create_selection_accepts_only_embedded_structs(executor):
    x = await embed_fixture(executor, UNPLACED)
    for source in (
        await executor.create_call(await embed_fixture(executor, NAMED_STRUCT)),
        await executor.create_struct([x, x, x]),
        await executor.create_struct([("a", x), ("b", x), ("c", x)]),
    ):
        member = await executor.create_selection(source, 0)
        assert (await member.compute(), str(member.type_signature)) == (10.0, "float32")
    for source in ([x, x], 10.0, x):
        with pytest.raises(TypeError):
            await executor.create_selection(source, 0)


@run_async
async def test_federating_executor_after_calls_has_recorded_transfer_sizes():
    executor, member = create_federating_executor(), "<float64[2],bool,string,int32*>"
    sent = ([1, 2], True, "abc", [1, 2, 3]), f"{member}@SERVER"
    await call_intrinsic(executor, "federated_broadcast", [sent], f"{member}@CLIENTS")
    await call_intrinsic(executor, "federated_sum", [AT_CLIENTS], AT_SERVER[1])
    assert [size.bits for size in executor.sizes.broadcast] == [128, 1, 24] * 3
    assert executor.sizes.aggregate == [(1, np.float32)] * 3


def test_reference_with_client_devices_assigns_them_round_robin(monkeypatch):
    used_devices, device = [], tf.device
    monkeypatch.setattr(tf, "device", lambda name: used_devices.append(name) or device(None))
    reference = fx.Reference(server_device="server", client_devices=["a", "b"])
    body = define_federated(
        AT_CLIENTS[1],
        lambda x: fx.federated_map(IDENTITY, fx.federated_sum(fx.federated_map(IDENTITY, x))),
    )
    assert reference.invoke(body, AT_CLIENTS[0]) == 33
    assert used_devices == ["a", "b", "a", "server"]


@pytest.mark.parametrize("runtime", [fx.Engine, fx.Reference])
def test_runtime_without_client_argument_uses_default_num_clients(runtime):
    count = fx.federated_computation(lambda: fx.federated_sum(fx.federated_value(1, fx.CLIENTS)))
    assert runtime().invoke(count, None) == 0
    assert runtime(default_num_clients=250).invoke(count, None) == 250
