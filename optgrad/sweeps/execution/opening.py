"""The report that a chunk starts from: a blank one, that of its runs' parents, or their own."""

import numpy as np

from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.records.memory import Records, corner
from optgrad.sweeps.records.report import Kind, Report


def _copy_checkpoints(report: Report, records: Records) -> None:
    for run, cell in enumerate(zip(report.rows, report.seeds, strict=True)):
        holder, place = records.held(*cell)
        assert holder, "A run is resumed only if it has a state."
        for kind, leaves in holder.checkpoints.items():
            if kind not in report.checkpoints:
                blank = [np.zeros((len(report.rows), *x.shape[1:]), x.dtype) for x in leaves]
                report.checkpoints[kind] = blank
            for stack, leaf in zip(report.checkpoints[kind], leaves, strict=True):
                # What comes from a file has lost a type such as bfloat16, but not its bits.
                stack[run] = leaf[place, ...].view(stack.dtype)
        if Kind.BEST in holder.checkpoints:
            report.best_at[run] = holder.best_at[place]


def opening_report(group: Group, chunk: Chunk, records: Records, is_resumed: bool) -> Report:
    members = np.tile(chunk.members, len(chunk.seeds))
    seeds = np.repeat(chunk.seeds, len(chunk.members))
    if group.origin and not is_resumed:
        return group.origin.report.take(members * records.seeds + seeds)
    report = group.blank_report(members, seeds, records.outline.dtype)
    if is_resumed:
        cells, slots = (report.rows, seeds), np.searchsorted(records.steps, group.recorded)
        report.step = int(records.reached[cells][0])
        report.metrics = {name: records.metrics[name][cells][:, slots] for name in report.metrics}
        report.seconds = records.seconds[cells][:, slots]
        for name, values in report.probes.items():
            values[...] = records.probes[name][corner(cells, values)]
        report.diverged_at, report.stopped_at = (
            records.diverged_at[cells],
            records.stopped_at[cells],
        )
        _copy_checkpoints(report, records)
    return report
