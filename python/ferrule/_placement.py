"""transformers' ways to name a type, a device and a budget, in Ferrule's words."""

from collections.abc import Mapping

from .errors import InputError

DeviceMap = str | int | Mapping[str, str | int]
MaxMemory = str | int | Mapping[str | int, str | int] | None


def dtype_name(dtype: object) -> str:
    """Also of a torch.dtype."""
    return str(dtype).removeprefix("torch.")


def device_name(device_map: DeviceMap) -> str:
    if isinstance(device_map, Mapping):
        if set(device_map) != {""}:
            raise InputError("a device_map cannot place single modules; use 'auto' with max_memory")
        device_map = device_map[""]
    return str(device_map)


def memory_limits(max_memory: MaxMemory) -> str:
    if isinstance(max_memory, Mapping):
        return ",".join(f"{pool}={limit}" for pool, limit in max_memory.items())
    return "" if max_memory is None else str(max_memory)
