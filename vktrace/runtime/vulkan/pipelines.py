"""Turns kernels into pipelines, which are shared in memory and cached on disk."""

import functools
import hashlib
import os
import re
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from vktrace.compiler.program import Kernel
from vktrace.core.errors import DeviceError
from vktrace.runtime.device import KernelStatistics
from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, struct, vk
from vktrace.runtime.vulkan.context import Context
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.glsl import GlslError, ShaderCompiler
from vktrace.runtime.vulkan.statistics import StatisticsReader, has_statistics, watches_spills

PUSH_CONSTANT_BYTES = 128
_CACHE_HEADER_BYTES = 32
_MAX_THREADS = 16


class Pipeline:
    """Destroyed once nothing holds it and the work that used it has finished."""

    def __init__(self, context: Context, handle: Handle, layout: Handle) -> None:
        self.handle, self.layout = handle, layout
        # Set if it was built with them.
        self.statistics: KernelStatistics | None = None
        release = functools.partial(context.destroy, handle)
        weakref.finalize(self, context.retire, release).atexit = False

    @property
    def spills(self) -> int:
        return (self.statistics.spills or 0) if self.statistics else 0


class Pipelines:
    def __init__(self, context: Context, compiler: ShaderCompiler, spirv_1_6: bool) -> None:
        self._context, self._compiler, self._spirv_1_6 = context, compiler, spirv_1_6
        self._disk = DiskCache(context.settings.cache_folder)
        self._driver = context.adapter.identity
        self._live: weakref.WeakValueDictionary[tuple[str, int | None], Pipeline]
        self._live = weakref.WeakValueDictionary()
        # Held while compiling, so that two threads never build one kernel. Calls carry on meanwhile.
        self.lock = threading.Lock()
        self._count_lock = threading.Lock()
        self._reader = StatisticsReader(context) if has_statistics(context) else None
        self.watches_spills = watches_spills(context)
        constants = struct(
            "VkPushConstantRange", stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PUSH_CONSTANT_BYTES
        )
        self._layout = context.create(
            "PipelineLayout", pushConstantRangeCount=1, pPushConstantRanges=constants
        )

    def get(self, kernels: Iterable[Kernel], with_statistics: bool = False) -> dict[Kernel, Pipeline]:
        """A pipeline for each kernel. Those that are new compile on several threads.

        `with_statistics` builds again those that have none. It may make the driver pass over its caches.
        """
        with_statistics = (with_statistics or self.watches_spills) and self._reader is not None
        keys = {kernel: (kernel.source, kernel.subgroup_size) for kernel in kernels}
        self._context.require_working()
        with self.lock:
            self._context.require_working()
            found = {
                key: pipeline
                for key in keys.values()
                if (pipeline := self._live.get(key)) and (pipeline.statistics or not with_statistics)
            }
            missing = {key: kernel for kernel, key in keys.items() if key not in found}
            built = dict(zip(missing, self._build_all(list(missing.values()), with_statistics), strict=True))
            self._live.update({key: pipeline for key, pipeline in built.items() if key not in self._live})
        found |= built
        return {kernel: found[key] for kernel, key in keys.items()}

    def statistics(self, kernels: Iterable[Kernel]) -> dict[Kernel, KernelStatistics]:
        """What the driver says of each kernel, which may be nothing."""
        kernels = list(kernels)
        if self._reader is None:
            return dict.fromkeys(kernels, KernelStatistics())
        built = self.get(kernels, with_statistics=True)
        return {kernel: pipeline.statistics or KernelStatistics() for kernel, pipeline in built.items()}

    def _build_all(self, kernels: list[Kernel], with_statistics: bool) -> list[Pipeline]:
        build = functools.partial(self._build, with_statistics=with_statistics)
        threads = min(len(kernels), os.cpu_count() or 1, _MAX_THREADS)
        # No thread can be started once the interpreter has begun to exit.
        if threads <= 1 or not threading.main_thread().is_alive():
            return list(map(build, kernels))
        with ThreadPoolExecutor(threads, "vktrace-compile") as executor:
            return list(executor.map(build, kernels))

    def _spirv(self, kernel: Kernel) -> bytes:
        key = ("spirv", self._compiler.identity, str(self._spirv_1_6), kernel.source)
        spirv = self._disk.get(*key)
        if spirv is None:
            with self._count_lock:
                self._context.counters.glsl_compiles += 1
            try:
                spirv = self._compiler.compile(kernel.source, self._spirv_1_6)
            except GlslError as error:
                log = _with_lines_quoted(str(error), kernel.source)
                raise GlslError(f"Kernel {kernel.name} does not compile:\n{log}".rstrip()) from None
            self._disk.put(spirv, *key)
        return spirv

    def _build(self, kernel: Kernel, with_statistics: bool = False) -> Pipeline:
        context, spirv = self._context, self._spirv(kernel)
        # A driver cache for each kernel needs no merging between processes, and is evicted by itself.
        kind = "pipeline with statistics" if with_statistics else "pipeline"
        key = (kind, self._driver, hashlib.sha256(spirv).hexdigest(), str(kernel.subgroup_size))
        saved = self._disk.get(*key) or b""
        module = context.create(
            "ShaderModule", codeSize=len(spirv), pCode=ffi.from_buffer("uint32_t[]", spirv)
        )
        try:
            data = ffi.from_buffer(saved) if saved else ffi.NULL
            cache = context.create("PipelineCache", initialDataSize=len(saved), pInitialData=data)
            try:
                pipeline = self._create(kernel, module, cache, with_statistics)
                if not saved and len(contents := self._contents(cache)) > _CACHE_HEADER_BYTES:
                    self._disk.put(contents, *key)
            finally:
                context.destroy(cache)
        finally:
            context.destroy(module)
        return pipeline

    def _create(self, kernel: Kernel, module: Handle, cache: Handle, with_statistics: bool) -> Pipeline:
        context = self._context
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=ffi.new("char[]", b"main"),
        )
        if kernel.subgroup_size is not None:
            if kernel.subgroup_size not in context.adapter.subgroup_sizes:
                raise DeviceError(
                    f"Kernel {kernel.name} needs subgroups of {kernel.subgroup_size}, "
                    f"which {context.adapter.name} does not promise."
                )
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            if context.adapter.chooses_subgroup_size:
                stage.pNext = required = struct("VkPipelineShaderStageRequiredSubgroupSizeCreateInfo")
                required.requiredSubgroupSize = kernel.subgroup_size
        info = struct(
            "VkComputePipelineCreateInfo", stage=stage[0], layout=self._layout, basePipelineIndex=-1
        )
        if with_statistics:
            info.flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        created = new("VkPipeline *")
        result = lib.vkCreateComputePipelines(context.device, cache, 1, info, ffi.NULL, created)
        context.check(result, f"build kernel {kernel.name}")
        with self._count_lock:
            context.counters.pipelines += 1
        pipeline = Pipeline(context, context.adopt("vkDestroyPipeline", created[0]), self._layout)
        if with_statistics and self._reader:
            pipeline.statistics = self._reader.read(pipeline.handle)
        return pipeline

    def _contents(self, cache: Handle) -> bytes:
        size = ffi.new("size_t *")
        if lib.vkGetPipelineCacheData(self._context.device, cache, size, ffi.NULL):
            return b""
        data = ffi.new("char[]", size[0])
        if lib.vkGetPipelineCacheData(self._context.device, cache, size, data):
            return b""
        return ffi.buffer(data, size[0])[:]


def _with_lines_quoted(log: str, source: str) -> str:
    """The compiler's messages, each with the line that it is about. A user's lines follow a `#line 1`."""
    lines, quoted = source.split("\n#line 1\n", 1)[-1].split("\n"), []
    for message in log.splitlines():
        quoted.append(message)
        found = re.search(r":(\d+):", message)
        if found and 0 < int(found[1]) <= len(lines) and "compilation terminated" not in message:
            quoted.append(f"  line {found[1]}: {lines[int(found[1]) - 1].strip()}")
    return "\n".join(quoted)
