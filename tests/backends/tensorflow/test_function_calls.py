import threading
from concurrent.futures import ThreadPoolExecutor, wait

from fedexp.backends.tensorflow.function_calls import serialize_first_call


def test_serialize_first_call_blocks_second_call_until_first_has_failed():
    finished_calls, started, may_finish = [], threading.Event(), threading.Event()

    def record_call(name):
        started.set()
        if name == "first":
            may_finish.wait()
        finished_calls.append(name)
        return 1 / (name != "first")

    serialized = serialize_first_call(record_call)
    with ThreadPoolExecutor(2) as pool:
        first_call = pool.submit(serialized, "first")
        started.wait()
        second_call = pool.submit(serialized, "second")
        wait([second_call], 0.05)
        may_finish.set()
    assert finished_calls == ["first", "second"]
    assert isinstance(first_call.exception(), ZeroDivisionError)
    assert second_call.result() == 1
