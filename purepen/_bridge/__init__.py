"""What needs both frameworks: DLPack, each one's oracle for the other's critics, and `crosscheck`."""
