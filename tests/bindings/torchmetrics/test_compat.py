"""What Roundel relies on in each private name of TorchMetrics."""

from unittest import mock

import torchmetrics
from torchmetrics.utilities.data import dim_zero_cat

from roundel._compat import torchmetrics as compat


def test_a_metric_gathers_its_states_once_for_each_result():
    metric = torchmetrics.CatMetric(distributed_available_fn=lambda: True)
    assert compat.reductions_of(metric) == {"value": dim_zero_cat}
    metric.update(1.0)
    with mock.patch.object(*compat.STATE_GATHERING, autospec=True) as gather:
        metric.compute(), metric.compute()
        default = torchmetrics.utilities.distributed.gather_all_tensors
        gather.assert_called_once_with(metric, default, process_group=None)
        compat.forget_result(metric)
        metric.compute()
    assert gather.call_count == 2


def test_a_metric_counts_its_updates_in_an_attribute():
    metric = torchmetrics.SumMetric()
    metric.update(1.0)
    assert getattr(metric, compat.UPDATE_COUNT) == 1
    metric.reset()
    assert getattr(metric, compat.UPDATE_COUNT) == 0
