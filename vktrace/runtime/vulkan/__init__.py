"""The Vulkan device: it loads a `Program`, records it once and replays it on each call."""
