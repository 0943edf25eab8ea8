"""From a trace to its result: steps, ledger and layers on each rank, then the summary and the findings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from nsyspipe.analysis.account import Account, account_for
from nsyspipe.analysis.batch import find_batch, mean_of
from nsyspipe.analysis.examine import Setting
from nsyspipe.analysis.executor import Map
from nsyspipe.analysis.expected_floor import FloorOptions, expected_floor, expected_program, model_config
from nsyspipe.analysis.findings import rank_findings
from nsyspipe.analysis.findings.case import Case
from nsyspipe.analysis.first_token import first_token, prefill_tokens
from nsyspipe.analysis.kernels.classify import Rules
from nsyspipe.analysis.known import Known
from nsyspipe.analysis.ledger.across_ranks import Peers, held_up_by_prefills
from nsyspipe.analysis.micro_batches import per_micro_batch
from nsyspipe.analysis.operations import describe_names
from nsyspipe.analysis.operators.table import about_roles, operator_table
from nsyspipe.analysis.overhead import profiler_cost
from nsyspipe.analysis.phases import DECODE, PHASES, PREFILL, Phase
from nsyspipe.analysis.replicas import compare_within_replicas, running_empty_steps, with_evident_tp
from nsyspipe.analysis.speculation import speculation_of
from nsyspipe.analysis.steps.find import Overrides
from nsyspipe.analysis.summary import summarise
from nsyspipe.analysis.verdict import verdict
from nsyspipe.analysis.warnings import about_the_trace, about_times
from nsyspipe.analysis.window import Window
from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Attribution, Notice
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Trace

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """What the user says."""

    rules: Rules
    phase: Phase | None = None  # by default the capture's, or prefill if the window holds nothing else
    overrides: Overrides = field(default_factory=Overrides)
    floor: FloorOptions = field(default_factory=FloorOptions)
    measured_ms: float | None = None


def analyse(
    trace: Trace, manifest: Manifest, options: Options, map_ranks: Map = map
) -> tuple[Attribution, Window]:
    _log.info("Classifying %s GPU operations", f"{sum(rank.ops.height for rank in trace.ranks):,}")
    names = describe_names(trace, options.rules)
    options.overrides.check(trace, names)
    alone = compare_within_replicas(trace, manifest, names)
    manifest = with_evident_tp(manifest, trace, names, alone)
    known = Known.from_manifest(manifest)
    program = expected_program(trace, manifest, options.floor, names)
    setting = Setting(names, options.phase or PHASES[manifest.phase], options.overrides, known, program)
    _log.info("Finding the steps and their ledgers")
    accounts, peers = _account_for_all(trace, alone, setting, map_ranks)
    # Where no capture has told of them, idle replicas show only now.
    if not manifest.idle_ranks and (idle := running_empty_steps(accounts, trace.server)):
        return analyse(trace, replace(manifest, idle_ranks=idle), options, map_ranks)
    if not options.phase and _holds_only_prefill(accounts):
        setting = replace(setting, phase=PREFILL)
        accounts, peers = _account_for_all(trace, alone, setting, map_ranks)
    phase = setting.phase
    if not any(account.step_ms for account in accounts):
        raise NsyspipeError(
            "the trace's GPU operations have no length: its times are damaged. Record it again."
        )
    counted = [account for account in accounts if account.counted.height]
    of_pipeline: list[Notice] = []
    if phase.decodes and not options.measured_ms:
        trace, manifest, of_pipeline = per_micro_batch(trace, manifest, counted, known.speculates)
    measured_ms = options.measured_ms or (_measured_step(manifest, counted) if phase.decodes else None)
    _log.info("Looking for what to fix")
    result = summarise(trace, names, accounts, phase, measured_ms)
    result.measured_spread_ms = (
        manifest.measured_spread_ms if measured_ms and not options.measured_ms else None
    )
    result.tokens_per_step = manifest.tokens_per_step
    result.audit = manifest.audit
    if phase.decodes:
        result.speculation = speculation_of([account.passes for account in counted], result)
        speculates = known.speculates or result.speculation is not None
        result.batch, result.batch_source = find_batch(counted, manifest, speculates)
        result.tokens = mean_of(counted, "tokens")
        result.tokens_source = "grids" if result.tokens else None
    elif counted:
        _add_prefill_figures(result, counted, manifest, known)
    result.floor, floor_warnings = expected_floor(trace, manifest, options.floor, result)
    if result.floor and (times := [account.roles for account in counted if account.roles]):
        result.operators = operator_table(times, names["name"], result.floor.operators)
    overhead = profiler_cost(result, counted)
    result.overhead_ms = overhead.ms
    result.verdict = verdict(result)
    # The cures follow --model too.
    manifest = replace(manifest, model_config=dict(model_config(manifest, options.floor)))
    case = Case(trace, manifest, result, counted, overhead, not any(peer.unmatched for peer in peers))
    result.host_functions = list(case.host.functions)
    result.findings = rank_findings(case)
    result.warnings = [
        *about_the_trace(trace, names, peers, accounts, manifest),
        *about_times(result, accounts, manifest),
        *of_pipeline,
        *floor_warnings,
        *about_roles(result),
    ]
    return result, Window(trace, peers, setting, accounts)


def _account_for_all(
    trace: Trace, peers: Sequence[Peers], setting: Setting, map_ranks: Map
) -> tuple[list[Account], list[Peers]]:
    on_one_rank, peers = partial(account_for, setting=setting), list(peers)
    accounts = list(map_ranks(on_one_rank, trace.ranks, peers))
    # A prefill on one data-parallel rank holds up the others. They learn of it only now, and are redone.
    if informed := held_up_by_prefills(peers, [account.steps for account in accounts]):
        redone = map_ranks(on_one_rank, [trace.ranks[index] for index in informed], list(informed.values()))
        for index, account in zip(informed, redone, strict=True):
            accounts[index], peers[index] = account, informed[index]
    return accounts, peers


def _holds_only_prefill(accounts: Sequence[Account]) -> bool:
    kinds = {kind for account in accounts for kind in account.steps["kind"].unique()}
    return accounts[0].phase.decodes and PREFILL.name in kinds and DECODE.name not in kinds


def _add_prefill_figures(
    result: Attribution, counted: list[Account], manifest: Manifest, known: Known
) -> None:
    result.tokens, result.tokens_source = prefill_tokens(counted, known.prompts)
    step_ms = result.measured_ms or result.step_ms
    result.first_token = found = first_token(
        manifest, known.prompts, result.tokens, result.tokens_source, step_ms
    )
    # The steps are only a part of the time to the first token. If they exceed it, tracing has slowed them.
    if found and not result.measured_ms and found.measured_ms / found.steps < result.step_ms:
        result.measured_ms = found.measured_ms / found.steps


def _measured_step(manifest: Manifest, counted: list[Account]) -> float | None:
    """Some servers' counters hold the prefills' time too. The window tells about how much that is."""
    if not (manifest.measured_ms and manifest.measured_includes_prefill and counted):
        return manifest.measured_ms
    steps, decode = counted[0].steps, counted[0].counted
    prefill_ms = float(steps.filter("interrupts")["ms"].sum()) / decode.height
    return max(manifest.measured_ms - prefill_ms, min(manifest.measured_ms, counted[0].busy_ms))
