"""From a `Graph` to a `Program`. Pure data in and out; nothing here touches Vulkan."""
