"""Lazy loading of networks by role, with a checksummed disk cache of prepared graphs."""

import hashlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from standoff_models.packs.registry import BUILTIN_DIRECTORY, ModelRegistry
from standoff_models.packs.roles import Role, Task
from standoff_models.runtime.bound_graphs import BoundGraph, BoundSession
from standoff_models.runtime.cache import read_cached_file, write_cached_file
from standoff_models.runtime.devices import CUDA, OPENVINO, ORT_CPU, get_core_count
from standoff_models.runtime.fixed_shapes import FixedShapeNetwork, list_input_shapes
from standoff_models.runtime.sessions import CallableNetwork, Network, Runtime

_CACHE_KEY_SOURCES = ("graphs.py", "preparing.py", "resnet.py")  # the code that prepares a graph


def _load_graph(
    registry: ModelRegistry, role: Role, provider: str, *, batched: bool, warping: bool
) -> tuple[bytes, Path | None]:
    """Return the serving graph of `role` for `provider`, and its cache path if it is built in."""
    entry, base_entry = registry.entries[role], registry.entries[role.base_role or role]
    for source in (base_entry, entry):
        registry.resolve_weights(source)  # A missing or modified file fails even on a cache hit.
    code = [Path(__file__).with_name(name).read_bytes() for name in _CACHE_KEY_SOURCES]
    key_text = repr(
        (entry.model, base_entry.model, provider, batched, warping, code, version("onnx"))
    )
    cache_key = hashlib.sha256(key_text.encode()).hexdigest()
    cache_path = user_cache_path("standoff") / f"{cache_key}.graph"
    if (graph := read_cached_file(cache_path)) is None:
        # Imported lazily, so that a worker with a warm cache never loads the onnx package.
        from standoff_models.runtime.preparing import prepare_graph

        graph = prepare_graph(registry, role, provider, batched, warping)
        if entry.directory != BUILTIN_DIRECTORY:
            return graph, None
        write_cached_file(cache_path, graph)
    return graph, cache_path


def load_network(
    registry: ModelRegistry, role: Role, runtime: Runtime, warping: bool = False
) -> Network:
    """Load the network for `role` on the CPU provider of `runtime`.

    With `warping`, the network also takes a sampling grid, and warps its batch before inference.
    """
    # In float32, OpenVINO gains little and needs static shapes.
    is_int8 = runtime.provider == OPENVINO and registry.entries[role].model.int8_ranges
    provider = OPENVINO if is_int8 else ORT_CPU
    graph, cache_path = _load_graph(registry, role, provider, batched=False, warping=warping)
    # The person detector takes half a second on one core, in the one worker that a camera has.
    thread_count = min(2, get_core_count()) if role is Role.BODY_DETECTOR else 1
    return Network(graph, provider, cache_path, thread_count)


def load_bound_graph(
    registry: ModelRegistry,
    role: Role,
    provider: str,
    warping: bool = False,
    create_session: Callable[[bytes, str], BoundSession] = BoundSession,
) -> BoundGraph:
    """Load `role` at its fixed shapes, and verify it against the CPU's float32 outputs."""
    input_shapes = list_input_shapes(registry, role)
    is_float16 = provider == CUDA and role.task is not Task.DETECTOR  # Boxes need the precision.
    graph, _ = _load_graph(
        registry,
        role,
        CUDA if is_float16 else ORT_CPU,
        batched=any(batch_sizes[-1] > 1 for batch_sizes in input_shapes.values()),
        warping=warping,
    )
    return BoundGraph(
        role,
        lambda: create_session(graph, provider),
        input_shapes,
        load_network(registry, role, Runtime(ORT_CPU), warping),
        provider=provider,
        precision="float16" if is_float16 else "float32",
        warping=warping,
    )


class NetworkCache:
    """Each role's network, loaded on first use."""

    def __init__(self, registry: ModelRegistry, runtime: Runtime) -> None:
        self.registry, self.runtime = registry, runtime
        self.loaded: dict[Role, CallableNetwork] = {}
        self._warping_networks: dict[Role, CallableNetwork] = {}

    def _open_network(self, role: Role, warping: bool) -> CallableNetwork:
        if self.runtime.open_remote_network:
            return self.runtime.open_remote_network(role, warping)
        if self.runtime.provider != CUDA:
            return load_network(self.registry, role, self.runtime, warping)
        graph = load_bound_graph(self.registry, role, CUDA, warping)
        return FixedShapeNetwork(
            graph.description, lambda size, images, grid: graph.run_batch(size, [images], grid)
        )

    def __getitem__(self, role: Role) -> CallableNetwork:
        if role not in self.loaded:
            self.loaded[role] = self._open_network(role, warping=False)
        return self.loaded[role]

    def get_warping_network(self, role: Role) -> CallableNetwork:
        """Return the variant of the network for `role` that also takes a sampling grid."""
        if role not in self._warping_networks:
            self._warping_networks[role] = self._open_network(role, warping=True)
        return self._warping_networks[role]

    def warm_up(self, role: Role) -> None:
        """Load and run `role`, so that failures precede requests."""
        preprocessing, network = self.registry.get_preprocessing(role), self[role]
        if not role.has_variable_input_size:
            network(np.zeros((1, preprocessing.height, preprocessing.width, 3), np.uint8))
