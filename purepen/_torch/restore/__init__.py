"""Put the critic back as it was, and hold the state that `backward()` delivers."""
