import pytest
import tensorflow as tf
from processes import build_process
from support import define_federated, define_local

import fedexp as fx

DATASETS, IDS = "{int64*}@CLIENTS", "{string}@CLIENTS"
INTS = define_local("string", lambda _: tf.data.Dataset.range(5))
FLOATS = define_local("string", lambda _: tf.data.Dataset.range(5, output_type=tf.float32))
VECTORS = define_local("string", lambda _: tf.data.Dataset.range(5).map(lambda x: x[None]))
compose_computation = fx.compose_dataset_computation_with_computation
compose_process = fx.compose_dataset_computation_with_iterative_process


def return_five(_):
    return fx.federated_value(5, fx.SERVER)


@pytest.mark.parametrize(
    ("parameter", "body", "expected"),
    [
        (DATASETS, return_five, f"({IDS} -> int32@SERVER)"),
        (
            f"<a=int32,dataset={DATASETS},b=float32>",
            lambda a, dataset, b: (a, dataset, b),
            f"(<a=int32,dataset={IDS},b=float32> -> <int32,{DATASETS},float32>)",
        ),
        (
            f"<a=int32,dataset=<int64,{DATASETS},float64>,b=float32>",
            return_five,
            f"(<a=int32,dataset=<int64,{IDS},float64>,b=float32> -> int32@SERVER)",
        ),
        (
            f"<{{bool*}}@CLIENTS,{DATASETS}>",
            return_five,
            f"(<{{bool*}}@CLIENTS,{IDS}> -> int32@SERVER)",
        ),
    ],
)
def test_compose_with_matching_parameter_replaces_it_with_ids(parameter, body, expected):
    assert (
        str(compose_computation(INTS, define_federated(parameter, body)).type_signature) == expected
    )


@pytest.mark.parametrize(
    ("dataset", "parameter", "error"),
    [
        (FLOATS, f"<a=int32,dataset={DATASETS},b=float32>", fx.SequenceTypeNotAssignableError),
        (INTS, "<int32>", fx.SequenceTypeNotFoundError),
        (INTS, "<int64*@SERVER>", fx.SequenceTypeNotFoundError),
        (INTS, "<{<int64*>}@CLIENTS>", fx.SequenceTypeNotFoundError),
        (INTS, f"<a=<{DATASETS}>,b={DATASETS}>", fx.MultipleMatchingSequenceTypesError),
        (FLOATS, DATASETS, TypeError),
        (INTS, "int32", TypeError),
        (define_local("int32", tf.abs), DATASETS, TypeError),
        (fx.tf_computation(lambda: tf.data.Dataset.range(5)), DATASETS, TypeError),
        (lambda _: tf.data.Dataset.range(5), DATASETS, TypeError),
    ],
)
def test_compose_with_mismatched_types_raises_specific_error(dataset, parameter, error):
    with pytest.raises(TypeError) as caught:
        compose_computation(dataset, define_federated(parameter, return_five))
    assert caught.type is error


def test_compose_with_invalid_body_raises_type_error():
    for body in (return_five, fx.federated_computation(lambda: 5)):
        with pytest.raises(TypeError):
            compose_computation(INTS, body)
    with pytest.raises(TypeError, match="IterativeProcess"):
        compose_process(INTS, return_five)


def test_composed_process_given_ids_builds_datasets(on_each_runtime):
    process = build_process(
        lambda _, data: fx.federated_sum(fx.sequence_sum(data)),
        f"<server_state=int64@SERVER,client_data={DATASETS}>",
        tf.constant(0, tf.int64),
    )
    composed = compose_process(INTS, process)
    expected = f"(<server_state=int64@SERVER,client_data={IDS}> -> int64@SERVER)"
    assert str(composed.next.type_signature) == expected
    assert composed.initialize is process.initialize
    assert composed.next(composed.initialize(), ["a", "b", "c"]) == 30


def test_composed_process_preserves_other_parameters_and_unknown_dimensions():
    three_parameters = build_process(
        lambda x: x[0], f"<int64@SERVER,int32,{DATASETS}>", tf.constant(0, tf.int64)
    )
    expected = f"(<int64@SERVER,int32,{IDS}> -> int64@SERVER)"
    assert str(compose_process(INTS, three_parameters).next.type_signature) == expected

    one = tf.constant([1], tf.int64)
    parameter = "<server_state=int64[?]@SERVER,client_data={int64[?]*}@CLIENTS>"
    wide = build_process(lambda _: fx.federated_value(one, fx.SERVER), parameter, one)
    expected = f"(<server_state=int64[?]@SERVER,client_data={IDS}> -> int64[1]@SERVER)"
    assert str(compose_process(VECTORS, wide).next.type_signature) == expected


def test_compose_process_with_sequence_state_or_no_dataset_raises():
    initialize = fx.federated_computation(lambda: fx.federated_eval(lambda: INTS("a"), fx.CLIENTS))
    with pytest.raises(TypeError, match="cannot hold a sequence"):
        compose_process(
            INTS, fx.IterativeProcess(initialize, define_federated(DATASETS, lambda x: x))
        )
    empty = fx.IterativeProcess(
        fx.federated_computation(lambda: ()), define_federated("<>", lambda x: x)
    )
    with pytest.raises(fx.SequenceTypeNotFoundError):
        compose_process(INTS, empty)


@pytest.mark.parametrize(
    ("parameter", "body"),
    [("float32@SERVER", lambda x: x), ("<int32@SERVER,bool>", lambda state, flag: (flag, state))],
)
def test_iterative_process_with_mismatched_state_raises_type_error(parameter, body):
    with pytest.raises(TypeError, match="next"):
        build_process(body, parameter, 0)
