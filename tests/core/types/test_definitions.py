from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import tensorflow as tf

import fedexp as fx
from fedexp import parse_type


@pytest.mark.parametrize(
    ("type_", "notation"),
    [
        (fx.TensorType(np.int32), "int32"),
        (fx.TensorType(tf.string), "string"),
        (fx.TensorType(np.float32, [3]), "float32[3]"),
        (fx.TensorType(tf.int64, [None, 2]), "int64[?,2]"),
        (fx.TensorType(np.int32, None), "'int32'(shape=None)"),
        (fx.StructType([]), "<>"),
        (fx.StructType([np.int32]), "<int32>"),
        (fx.StructType([("a", np.int32), np.float32]), "<a=int32,float32>"),
        (fx.SequenceType(np.int64), "int64*"),
        (fx.SequenceType({"x": (np.float32, [None]), "y": np.int32}), "<x=float32[?],y=int32>*"),
        (fx.FunctionType(np.int32, np.bool_), "(int32 -> bool)"),
        (fx.FunctionType(None, np.float32), "( -> float32)"),
        (fx.FunctionType((), np.float32), "(<> -> float32)"),
        (fx.FederatedType(np.int32, fx.CLIENTS), "{int32}@CLIENTS"),
        (fx.FederatedType(np.int32, fx.CLIENTS, all_equal=True), "int32@CLIENTS"),
        (fx.FederatedType(np.int32, fx.SERVER), "int32@SERVER"),
        (fx.AbstractType("T"), "T"),
        (fx.PlacementType(), "placement"),
    ],
    ids=str,
)
def test_notation_of_each_type_round_trips(type_, notation):
    assert str(type_) == notation
    assert parse_type(notation) == type_


@pytest.mark.parametrize(
    ("spec", "notation"),
    [
        (tf.float32, "float32"),
        ((tf.float32, [2, None]), "float32[2,?]"),
        ([tf.int32, tf.bool], "<int32,bool>"),
        ((tf.int32, tf.bool), "<int32,bool>"),
        (OrderedDict(b=tf.int32, a=(tf.bool, [1])), "<b=int32,a=bool[1]>"),
        (namedtuple("Pair", "x y")(tf.int32, tf.string), "<x=int32,y=string>"),
        ([("a", tf.int32), ("b", [tf.bool])], "<a=int32,b=<bool>>"),
        (tf.TensorSpec([None], tf.int64), "int64[?]"),
        (tf.TensorSpec(None, tf.int64), "'int64'(shape=None)"),
    ],
    ids=str,
)
def test_to_type_with_shorthand_returns_expected_type(spec, notation):
    assert str(fx.to_type(spec)) == notation


def test_placement_uri_is_lowercase_name():
    assert (fx.CLIENTS.uri, fx.SERVER.uri) == ("clients", "server")


def test_struct_type_with_duplicate_name_raises_value_error():
    with pytest.raises(ValueError, match="distinct names"):
        fx.StructType([("a", np.int32), ("a", np.int32)])


@pytest.mark.parametrize(
    "notation",
    [
        "{<int32@SERVER>}@CLIENTS",
        "<a=<( -> int32)>>@SERVER",
        "<int32@SERVER>*",
        "<( -> int32)>*",
        "<<int32*>>*",
    ],
)
def test_parse_type_with_ill_formed_type_raises_type_error(notation):
    with pytest.raises(TypeError):
        parse_type(notation)


@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [
        ("int32[?]", "int32[3]", True),
        ("int32[3]", "int32[?]", False),
        ("int32[?]", "int32", False),
        ("int32[?]", "'int32'(shape=None)", False),
        ("'int32'(shape=None)", "int32[2,3]", True),
        ("int64", "int32", False),
        ("<int32>", "int32", False),
        ("<a=int32>", "<int32>", True),
        ("<int32>", "<a=int32>", False),
        ("<a=int32,b=int32>", "<b=int32,a=int32>", False),
        ("<int32>", "<int32,int32>", False),
        ("int64[?]*", "int64[1]*", True),
        ("int64*", "float32*", False),
        ("(int32[3] -> int32[?])", "(int32[?] -> int32[3])", True),
        ("(int32[?] -> int32[3])", "(int32[3] -> int32[?])", False),
        ("( -> int32)", "(<> -> int32)", False),
        ("{int32}@CLIENTS", "int32@CLIENTS", True),
        ("int32@CLIENTS", "{int32}@CLIENTS", False),
        ("int32@CLIENTS", "int32@SERVER", False),
        ("placement", "placement", True),
    ],
)
def test_is_assignable_from_for_type_pair_returns_expected(target, source, expected):
    assert parse_type(target).is_assignable_from(parse_type(source)) is expected


def test_is_assignable_from_on_abstract_type_raises_type_error():
    with pytest.raises(TypeError, match="abstract"):
        parse_type("T").is_assignable_from(parse_type("T"))


def test_type_equivalence_compares_names_and_ignores_containers():
    assert fx.to_type([np.int32]).is_equivalent_to(fx.to_type((np.int32,)))
    with pytest.raises(fx.TypesNotEquivalentError):
        parse_type("<a=int32>").check_equivalent_to(parse_type("<int32>"))
    with pytest.raises(fx.TypeNotAssignableError):
        parse_type("<int32>").check_assignable_from(parse_type("<a=int32>"))
    assert issubclass(fx.TypesNotEquivalentError, TypeError)
    assert issubclass(fx.TypeNotAssignableError, TypeError)
