apiVersion: v2
name: foldstream
description: Classifies a Kafka topic of tweets or reviews, exactly once.
type: application
version: 0.2.4
appVersion: 0.2.4
