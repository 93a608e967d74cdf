"""A seeded fault harness: real worker processes on real Apache Kafka, audited against a replay."""
