"""DistributedDataParallel, FSDP2 and other libraries' wrappers, which expect one pass for each step."""
