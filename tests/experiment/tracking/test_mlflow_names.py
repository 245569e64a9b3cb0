from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name, _validate_param

from fedexp.experiment.tracking.mlflow_names import assign_metric_key, decode_name, encode_name


@given(st.text("ab_x28./ (µ%:\n#") | st.text(max_size=300))
def test_encode_name_for_any_text_returns_valid_reversible_key(name):
    key = encode_name(f"dataset.types.{name}")
    _validate_param(key, "")
    _validate_metric_name(assign_metric_key(name, {}))
    assert len(key) == 250 or decode_name(key) == f"dataset.types.{name}"


def test_assign_metric_key_on_collision_returns_distinct_keys():
    keys = {}
    assert len({assign_metric_key(name, keys) for name in ("a(b)", "a[b]", "a(b)")}) == 2
