"""What the benchmarks that go over HTTP share."""
