"""The Trainer under DeepSpeed ZeRO 3, which here shards even the smallest parameter."""

from conformance.subjects.stacks.zero2 import ZeroSubject

SUBJECT = ZeroSubject(stage=3, stage3_param_persistence_threshold=0)
