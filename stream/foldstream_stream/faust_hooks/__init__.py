"""Every reach into the internals of Faust and of the aiokafka consumer under it.

Faust supplies group membership, the consumer's thread and the agents. Its acks, commits, producer and
table recovery go unused: together they lose or repeat events after a crash, and cost 300 µs per event.
"""
