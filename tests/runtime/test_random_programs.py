"""Random programs, whose results must be equal on every runtime and after every conversion.

Values are small integers, so the agreement is exact. Zeros are identities, merges are associative
(one is not commutative), and randomness is keyed.
"""

import tensorflow as tf
from hypothesis import event, given, settings
from hypothesis import strategies as st
from support import assert_same, define_federated, define_local

import fedexp as fx

PARAMETER = "<int32@SERVER,{<number=int32,readings=int32*>}@CLIENTS>"
UNARY = [
    define_local("int32", lambda x: (3 * x + 1) % 101),
    define_local("int32", lambda x: tf.cond(x > 20, lambda: x - 7, lambda: x + 5)),
    define_local("int32", lambda x: tf.random.stateless_uniform((), [x, 1], 0, 50, tf.int32)),
    define_federated("int32", lambda x: x),
]
BINARY = [
    define_local("<int32,int32>", lambda a, b: (a * b + a) % 97),
    define_local("<int32,int32>", lambda a, b: tf.maximum(a, b + 1)),
]
STEP = define_local("<int32,int32,int32>", lambda total, x, context: (2 * total + x + context) % 89)
APPEND = define_local("<int32[?],int32>", lambda values, x: tf.concat([values, [x]], 0))
JOIN = define_local("<int32[?],int32[?]>", lambda a, b: tf.concat([a, b], 0))
SUM_BY_INDEX = define_local(
    "int32[?]", lambda values: tf.reduce_sum(values * tf.range(tf.size(values))) % 83
)
KEYS = define_local("int32", lambda x: tf.stack([x % 3, 2]))
TO_FLOAT = define_local("int32", lambda x: tf.cast(x % 64, tf.float32))
WEIGHT = define_local("int32", lambda x: x % 3 + 1)
ROUNDED = define_local("float32", lambda x: tf.cast(tf.where(x >= 0, 8 * x, 0), tf.int32))
SMALL = define_local("int32", lambda x: x % 200)
SEVEN = fx.tf_computation(lambda: 7)


def map_function(functions, choice, argument):
    return fx.federated_map(functions[choice % len(functions)], argument)


def map_to_small_range(value):
    return fx.federated_map(SMALL, value)


def compute_weighted_mean(values, weights):
    mean = fx.federated_mean(fx.federated_map(TO_FLOAT, values), fx.federated_map(WEIGHT, weights))
    return fx.federated_map(ROUNDED, mean)


def select_entries(keys, table):
    two = fx.federated_value(2, fx.SERVER)
    return fx.federated_select(fx.federated_map(KEYS, keys), two, table, BINARY[0])


# Parameters: a server value, two client values, a client sequence and a variant index.
OPERATIONS = [
    lambda s, c, d, q, n: map_function(UNARY, n, s),
    lambda s, c, d, q, n: map_function(UNARY, n, c),
    lambda s, c, d, q, n: map_function(BINARY, n, (c, d)),
    lambda s, c, d, q, n: map_function(BINARY, n, (c, fx.federated_broadcast(s))),
    lambda s, c, d, q, n: fx.federated_broadcast(s),
    lambda s, c, d, q, n: fx.federated_map_all_equal(UNARY[0], fx.federated_broadcast(s)),
    lambda s, c, d, q, n: fx.federated_value(UNARY[0](n), [fx.CLIENTS, fx.SERVER][n % 2]),
    lambda s, c, d, q, n: fx.federated_eval(SEVEN, [fx.CLIENTS, fx.SERVER][n % 2]),
    lambda s, c, d, q, n: fx.federated_zip({"a": c, "b": (d, c)}).b[n % 2],
    lambda s, c, d, q, n: fx.sequence_map(UNARY[n % 3], q),
    lambda s, c, d, q, n: fx.sequence_sum(q),
    lambda s, c, d, q, n: fx.sequence_reduce(q, c, STEP, d),
    lambda s, c, d, q, n: select_entries(c, s),
]
AGGREGATIONS = [
    lambda s, c, d, q, n: map_to_small_range(fx.federated_sum(c)),
    lambda s, c, d, q, n: map_to_small_range([fx.federated_min, fx.federated_max][n % 2](c)),
    lambda s, c, d, q, n: compute_weighted_mean(c, d),
    lambda s, c, d, q, n: fx.federated_aggregate(c, [], APPEND, JOIN, SUM_BY_INDEX),
    lambda s, c, d, q, n: fx.federated_secure_sum_bitwidth(map_to_small_range(c), 8),
    lambda s, c, d, q, n: [fx.federated_secure_modular_sum, fx.federated_secure_sum][n % 2](
        map_to_small_range(c), 200
    ),
]


def generate_steps(operations, min_size, max_size):
    choices = st.lists(st.integers(0, 5), min_size=5, max_size=5)
    return st.lists(
        st.tuples(st.sampled_from(operations), choices), min_size=min_size, max_size=max_size
    )


def build_process(recipe, returns_sequence):
    """Builds a process from `recipe`. Each step's operands are recent values of their kinds."""

    def next_(state, data):
        server, clients, sequences = [state], [data.number], [data.readings]
        for operation, (*ages, number) in recipe:
            pools = zip((server, clients, clients, sequences), ages, strict=True)
            value = operation(*(pool[-1 - age % min(len(pool), 3)] for pool, age in pools), number)
            is_sequence = isinstance(value.type_signature.member, fx.SequenceType)
            at_server = value.type_signature.placement is fx.SERVER
            (sequences if is_sequence else server if at_server else clients).append(value)
        output = fx.federated_zip((clients[-2:], sequences[-1:] if returns_sequence else []))
        return server[-1], fx.federated_zip(server), output

    initialize = fx.federated_computation(lambda: fx.federated_value(1, fx.SERVER))
    return fx.IterativeProcess(initialize, define_federated(PARAMETER, next_))


def aggregate_twice(s, c, d, q, n):
    """Adds a second round trip, in which the clients use an aggregate and aggregate again."""
    total = fx.federated_broadcast(map_to_small_range(fx.federated_sum(c)))
    return map_to_small_range(fx.federated_sum(map_function(BINARY, n, (d, total))))


READINGS = st.lists(st.integers(0, 99), max_size=3)


@settings(max_examples=40)
@given(
    recipe=st.tuples(
        generate_steps(OPERATIONS, 1, 5),
        generate_steps(AGGREGATIONS, 1, 2),
        generate_steps([aggregate_twice], 0, 1),
        generate_steps(OPERATIONS + AGGREGATIONS, 0, 4),
    ),
    data=st.lists(st.tuples(st.integers(0, 99), READINGS), max_size=5),
    fanout=st.sampled_from([None, 2, 3]),
    returns_sequence=st.booleans(),
)
def test_random_program_on_engine_saved_and_canonical_matches_reference(
    tmp_path_factory, recipe, data, fanout, returns_sequence
):
    process = build_process([step for part in recipe for step in part], returns_sequence)
    expected = fx.Reference().invoke(process.next, (5, data))
    outcome = fx.Engine(fanout=fanout, lowering="vectorized").run(process.next, (5, data))
    event(f"lowerings: {sorted(set(outcome.lowerings))}")
    assert_same(outcome.value, expected)

    path = tmp_path_factory.mktemp("saved") / "next.fx"
    fx.save(process.next, path)
    assert_same(fx.load(path)(5, data), expected)

    try:
        form = fx.to_canonical_form(process)
    except ValueError as error:
        event(f"no canonical form: {str(error)[:30]}")
    else:
        event("has a canonical form")
        assert_same(form.to_process().next(5, data), expected)
