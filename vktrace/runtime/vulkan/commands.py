"""Command buffers, and the few commands and barriers that go into them."""

from typing import NamedTuple

from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, struct, vk
from vktrace.runtime.vulkan.context import Context
from vktrace.runtime.vulkan.pipelines import Pipeline

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_INDIRECT = vk.VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_INDIRECT_ACCESS = vk.VK_ACCESS_INDIRECT_COMMAND_READ_BIT
_HOST_ACCESS = vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT


class Place(NamedTuple):
    """A byte as Vulkan's own commands name it, which is not by address."""

    buffer: Handle
    offset: int


class Scope(NamedTuple):
    """What a barrier orders."""

    stages_before: int
    stages_after: int
    accesses: Handle


def _scope(stages_before: int, writes: int, stages_after: int, accesses: int) -> Scope:
    memory = struct("VkMemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)
    return Scope(stages_before, stages_after, memory)


KERNELS = _scope(_COMPUTE, vk.VK_ACCESS_SHADER_WRITE_BIT, _COMPUTE, _SHADER_ACCESS)
GATED_KERNELS = _scope(
    _COMPUTE | _INDIRECT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
    _COMPUTE | _INDIRECT,
    _SHADER_ACCESS | _INDIRECT_ACCESS,
)
EVERYTHING = _scope(
    _COMPUTE | _TRANSFER | _INDIRECT,
    _WRITES,
    _COMPUTE | _TRANSFER | _INDIRECT,
    _SHADER_ACCESS | _TRANSFER_ACCESS | _INDIRECT_ACCESS,
)
# Waiting alone does not bring the device's writes to the host, to be read or to be overwritten.
HOST_READS = _scope(_COMPUTE | _TRANSFER, _WRITES, vk.VK_PIPELINE_STAGE_HOST_BIT, _HOST_ACCESS)

ONCE = struct("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
REPEATEDLY = struct("VkCommandBufferBeginInfo")
# It may be submitted again while it is still running.
OVERLAPPING = struct("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)


class Commands:
    """One command buffer. Every method needs the context's lock."""

    def __init__(self, context: Context) -> None:
        self._context = context
        info = struct("VkCommandBufferAllocateInfo", commandPool=context.command_pool, commandBufferCount=1)
        created = new("VkCommandBuffer *")
        context.check(
            lib.vkAllocateCommandBuffers(context.device, info, created), "allocate a command buffer"
        )
        self.handle = created[0]
        self._bound: Handle = None

    def begin(self, usage: Handle) -> "Commands":
        self._context.check(lib.vkResetCommandBuffer(self.handle, 0), "reset a command buffer")
        self._context.check(lib.vkBeginCommandBuffer(self.handle, usage), "begin a command buffer")
        self._bound = None
        return self

    def end(self) -> Handle:
        self._context.check(lib.vkEndCommandBuffer(self.handle), "record a command buffer")
        return self.handle

    def free(self) -> None:
        lib.vkFreeCommandBuffers(self._context.device, self._context.command_pool, 1, [self.handle])

    def barrier(self, scope: Scope) -> None:
        before, after, accesses = scope
        lib.vkCmdPipelineBarrier(self.handle, before, after, 0, 1, accesses, 0, ffi.NULL, 0, ffi.NULL)

    def dispatch(self, pipeline: Pipeline, constants: bytes, groups: tuple[int, int, int] | Place) -> None:
        """Run a kernel. If `groups` is a place, the device reads the counts from there."""
        if pipeline.handle is not self._bound:
            lib.vkCmdBindPipeline(self.handle, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
            self._bound = pipeline.handle
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        lib.vkCmdPushConstants(self.handle, pipeline.layout, stage, 0, len(constants), constants)
        if isinstance(groups, Place):
            lib.vkCmdDispatchIndirect(self.handle, *groups)
        else:
            lib.vkCmdDispatch(self.handle, *groups)

    def copy(self, source: Place, destination: Place, size: int) -> None:
        region = new("VkBufferCopy *", (source.offset, destination.offset, size))
        lib.vkCmdCopyBuffer(self.handle, source.buffer, destination.buffer, 1, region)

    def fill(self, destination: Place, size: int, word: int) -> None:
        """Set `size` bytes, a multiple of four, to copies of a 32-bit word."""
        lib.vkCmdFillBuffer(self.handle, *destination, size, word)

    def timestamp(self, queries: Handle, index: int) -> None:
        lib.vkCmdWriteTimestamp(self.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries, index)
