"""What needs both frameworks: DLPack, the JAX oracle for torch critics, and `crosscheck`."""
