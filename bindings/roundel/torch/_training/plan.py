"""What stays the same from one round to the next."""

import sys

from roundel import _core
from roundel._compression import NoneCompressor
from roundel._naming import bucket_name
from roundel._process_sets import group_rank_in, members_of
from roundel.torch._state import NamedTensors
from roundel.torch._training.buckets import plan_buckets
from roundel.torch._training.carry import Carry
from roundel.torch._training.options import Options
from roundel.torch._training.watch import watch_of


class Plan:
    def __init__(self, name: str, trainable: NamedTensors, options: Options, carry: Carry) -> None:
        self.name = name
        self.options = options
        self.carry = carry
        self.ranks = members_of(options.process_set)
        sides = {param.is_cuda for _, param in trainable}
        self.is_on_cpu = True not in sides
        # Autograd runs the hooks of CPU and GPU parameters on two threads at once, so a mixture
        # gets one bucket, which leaves when both are done.
        if len(sides) > 1:
            self.buckets = plan_buckets(trainable, sys.maxsize)
        else:
            self.buckets = plan_buckets(trainable, _core.bucket_size(), options.groups)
        self.params = [param for bucket in self.buckets for param in bucket.params]
        self.bucket_of = {
            param: index for index, bucket in enumerate(self.buckets) for param in bucket.params
        }
        self.bucket_names = [bucket_name(name, index) for index in range(len(self.buckets))]
        self.status_name = f"{name}.status"
        self.arithmetic = options.arithmetic
        self.is_compressed = options.compression is not NoneCompressor
        self.has_complex = any(param.is_complex() for param in self.params)
        # Those that buckets leave out, since all members have seen their gradients to be sparse.
        self.sparse = {param for param in self.params if watch_of(param).is_sparse}
        # Higher for a lower member, so that Max finds the lowest.
        self.seniority = len(self.ranks) - group_rank_in(options.process_set)
