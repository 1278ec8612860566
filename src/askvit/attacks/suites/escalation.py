"""The search for a model whose gradients are masked: successive halving over the images that are still robust.

Each round alternates random search, which crosses the plateaus that stop the gradients, with gradient ascent, which
refines what the random search found. Later rounds are longer, and take only the images with the largest margin loss.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from askvit.attacks.black_box.random_search import RandomSearch
from askvit.attacks.black_box.square import Square
from askvit.attacks.gradient.successive_halving import HalvingRound, SuccessiveHalvingSearch
from askvit.attacks.state import AttackState
from askvit.attacks.suites.gradient_search import FULL_SCREENING_ROUND, WARMUP_STEPS, use_surrogate_gradients

TYPICAL_PASSES_PER_IMAGE = 800
MIN_ADMITTED_COUNT = 2
LOCAL_ASCENT = HalvingRound(math.inf, 12, initial_step_size=0.5, resume=True)


@dataclass(frozen=True)
class EscalationRound:
    admitted_fraction: float  # of the images; as many more follow for as long as the farther half has a success
    target_count: int  # for gradient ascent from random starts
    restarts: int
    ascent_steps: int
    restart_queries: int  # of random search from its own start, which does not depend on any gradient
    cycle_count: int  # of random search from the best iterate, each followed by LOCAL_ASCENT
    cycle_queries: int


ROUNDS = (
    EscalationRound(
        1, target_count=2, restarts=1, ascent_steps=15, restart_queries=30, cycle_count=1, cycle_queries=50
    ),
    EscalationRound(1 / 3, 3, restarts=1, ascent_steps=30, restart_queries=100, cycle_count=2, cycle_queries=120),
    EscalationRound(1 / 9, 3, restarts=2, ascent_steps=40, restart_queries=300, cycle_count=5, cycle_queries=160),
    EscalationRound(1 / 27, 3, restarts=3, ascent_steps=60, restart_queries=1500, cycle_count=12, cycle_queries=200),
)


@dataclass(frozen=True)
class EscalationPlan:
    """The searches of every round, which sets their numbers of steps, restarts and queries."""

    ascent: HalvingRound
    restart_search: RandomSearch
    cycle_search: RandomSearch


DEFAULT_PLAN = EscalationPlan(HalvingRound(math.inf, 1, relaxation=0.3), Square(), Square(first_area=0.05))


def run_escalation(state: AttackState, plan: EscalationPlan = DEFAULT_PLAN) -> None:
    use_surrogate_gradients(state)
    search = SuccessiveHalvingSearch(state)
    search.run_warmup(WARMUP_STEPS)
    search.run_round(FULL_SCREENING_ROUND)
    for escalation_round in ROUNDS:
        _run_while_successful(search, escalation_round, plan)


def _run_while_successful(
    search: SuccessiveHalvingSearch, escalation_round: EscalationRound, plan: EscalationPlan
) -> None:
    state = search.state
    rows = state.start().rows
    rows = rows[search.best_margins[rows].argsort(descending=True, stable=True)]
    admitted_count = max(math.ceil(escalation_round.admitted_fraction * len(state.images)), MIN_ADMITTED_COUNT)
    for admitted_rows in rows.split(admitted_count):
        _run_round(search, admitted_rows, escalation_round, plan)
        if not state.is_successful[admitted_rows[len(admitted_rows) // 2 :]].any():
            return


def _run_round(
    search: SuccessiveHalvingSearch, rows: Tensor, escalation_round: EscalationRound, plan: EscalationPlan
) -> None:
    ascent = replace(plan.ascent, steps=escalation_round.ascent_steps, restarts=escalation_round.restarts)
    search.ascend_top_targets(rows, escalation_round.target_count, ascent)
    search.run_random_search(rows, replace(plan.restart_search, queries=escalation_round.restart_queries), resume=False)
    for _ in range(escalation_round.cycle_count):
        search.run_random_search(rows, replace(plan.cycle_search, queries=escalation_round.cycle_queries))
        search.ascend_top_targets(rows, 1, LOCAL_ASCENT)
