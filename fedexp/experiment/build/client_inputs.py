"""The clients' arguments of a round: their ids and keys, or their values from the config."""

from collections.abc import Callable, Sequence
from typing import Any

from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.sequences import CLIENT_ID, KEY, SHARE
from fedexp.core.prng import derive_keys
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.types.definitions import SequenceType, StructType, Type, varies_by_client
from fedexp.core.types.values import Stacked, to_host_leaves
from fedexp.data.store import ClientIdIndex
from fedexp.learning.rounds import CLIENT_ROUND_INFO_TYPE
from fedexp.simulation.cohort_schedulers import Cohort

ClientFeed = Callable[[int, Cohort], Any]  # (round, cohort) -> the data argument of `next`

ROUND_INFO_PARAMETER, STATES_PARAMETER = "client_facts", "client_states"
_RESERVED_PARAMETERS = {ROUND_INFO_PARAMETER, STATES_PARAMETER}
_READER_ARGUMENT_TYPE = StructType({"id": CLIENT_ID, "key": KEY, "share": SHARE})


def create_id_feed(reader: Computation, id_index: ClientIdIndex, seed: int) -> ClientFeed:
    """Returns the feed of those of each client's id, key and share of work that `reader` takes."""
    parameter = reader.type_signature.parameter
    is_struct = _is_substructure(parameter, _READER_ARGUMENT_TYPE) and has_parameter(reader, "id")
    if parameter != CLIENT_ID and not is_struct:
        raise UsageError(
            f"A dataset computation must take {CLIENT_ID}, or a struct of id and any other members "
            f"of {_READER_ARGUMENT_TYPE}, not {parameter}."
        )

    def build_argument(round_: int, cohort: Cohort) -> Stacked:
        clients, ids = cohort.clients, id_index.get_ids(cohort.clients)
        if parameter == CLIENT_ID:
            return Stacked(ids, len(clients))
        keys = derive_keys(seed, "batches", round_, clients)
        return select_members({"id": ids, "key": keys, "share": cohort.shares}, parameter)

    return build_argument


def create_inline_feed(values: Sequence[Any], process: IterativeProcess) -> ClientFeed:
    """Returns the feed of `values`, one for each client, after checking their types."""
    parameters = get_client_parameters(process)
    (data_parameter,) = parameters.keys() - _RESERVED_PARAMETERS
    for index, value in enumerate(values):
        try:
            to_host_leaves(value, parameters[data_parameter])
        except TypeError as error:
            raise UsageError(
                f"dataset.clients[{index}] does not match the parameter of next. {error}"
            ) from error
    return lambda _, cohort: [values[index] for index in cohort.clients]


def has_parameter(reader: Computation, name: str) -> bool:
    """Whether the parameter of `reader` is a struct with a member `name`."""
    parameter = reader.type_signature.parameter
    return isinstance(parameter, StructType) and name in parameter.names


def get_batch_type(reader: Computation) -> Type:
    """Returns the element type of the sequence that `reader` returns."""
    if not isinstance(result := reader.type_signature.result, SequenceType):
        raise UsageError(f"A dataset computation must return a sequence, not {result}.")
    return result.element


def select_members(columns: dict[str, Any], struct_type: Any) -> Stacked:
    """Returns those of the clients' `columns` that are members of `struct_type`."""
    return Stacked({name: columns[name] for name in struct_type.names}, len(columns["key"]))


def get_client_parameters(process: IterativeProcess) -> dict[str, Type]:
    """Returns the member type of each parameter of `process.next` after the state, by name.

    Raises:
        UsageError: If the runner cannot supply those parameters.
    """
    parameter = process.next.type_signature.parameter
    if isinstance(parameter, StructType) and parameter is not process.state_type:
        members = {
            name or str(index): type_.member
            for index, (name, type_) in enumerate(zip(parameter.names, parameter, strict=True))
            if varies_by_client(type_)
        }
        round_info_type = members.get(ROUND_INFO_PARAMETER, CLIENT_ROUND_INFO_TYPE)
        if (
            len(members.keys() - _RESERVED_PARAMETERS) == 1
            and len(members) == len(parameter) - 1
            and _is_substructure(round_info_type, CLIENT_ROUND_INFO_TYPE)
        ):
            return members
    raise UsageError(
        f"next must take the state and the clients' data. It may also take {STATES_PARAMETER}, and "
        f"{ROUND_INFO_PARAMETER} with any members of {CLIENT_ROUND_INFO_TYPE}. It takes "
        f"{parameter}."
    )


def _is_substructure(candidate: Any, struct_type: Any) -> bool:
    """Whether `candidate` is a struct whose members are all in `struct_type`."""
    return isinstance(candidate, StructType) and all(
        name in struct_type.names and struct_type[name] == member
        for name, member in zip(candidate.names, candidate, strict=True)
    )
