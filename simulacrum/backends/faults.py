"""Errors that a GPU finds during a step, reported to the host without making the step wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from simulacrum.contract.actions import ActionSpec
from simulacrum.errors import BAD_ENTRY, BAD_VALUE, FAULT_CODE, FAULT_ROW, RECORD_COLUMNS


class FaultLog:
    """One record on the device for each block of rows, and an alarm in host memory that the device can set."""

    def __init__(
        self, actions: ActionSpec, blocks: int, device: torch.device, faults: Sequence[Exception] = ()
    ) -> None:
        self.actions = actions
        self.faults = faults
        self.device = device
        self.records = torch.zeros((blocks, RECORD_COLUMNS), dtype=torch.int64, device=device)
        self.alarm = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.alarm_view = self.alarm.numpy().data

    def note_bad_actions(self, bad: Tensor, actions: Tensor) -> None:
        """Record the first true entry of bool[N, values], in torch calls that never read the device."""
        at = bad.flatten().to(torch.uint8).argmax(keepdim=True)
        value = actions.flatten().gather(0, at)
        value = value.double().view(torch.int64) if self.actions.continuous else value
        record = self.records[0, BAD_ENTRY : BAD_VALUE + 1]
        record.copy_(torch.where(bad.any(), torch.cat([at + 1, value]), record))
        self.alarm.copy_(record[:1].ne(0).int(), non_blocking=True)

    def check(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        if not self.alarm_view[0]:
            return
        records = self.records.to("cpu", copy=True)
        self.records.zero_()
        self.alarm.zero_()
        with_fault = records[records[:, FAULT_CODE] > 0]
        if len(with_fault) > 0:
            record = with_fault[0]
            raise in_row(self.faults[int(record[FAULT_CODE]) - 1], int(record[FAULT_ROW]) - 1)
        with_bad_action = records[records[:, BAD_ENTRY] > 0]
        if len(with_bad_action) > 0:
            record = with_bad_action[0]
            value = record[BAD_VALUE].view(torch.float64) if self.actions.continuous else record[BAD_VALUE]
            outcome = "That was in an earlier step, which left the row as it was. This call did nothing."
            row, column = divmod(int(record[BAD_ENTRY]) - 1, self.actions.low.numel())
            raise self.actions.error(row, column, value.item(), outcome)


def in_row(fault: Exception, row: int) -> Exception:
    return type(fault)(f"{fault} (row {row})")
