"""Serving from Kafka to Kafka."""
