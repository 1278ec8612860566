"""The verdicts under L1 and L0: the stages of the Lp verdict, with `SparseRound` for ascent and Sparse-RS for Square.

The margin has many local maxima even on a smooth model, one for each choice of the changed values. So the search
repeats short ascents, where the Lp verdict lengthens them.
"""

import math
from dataclasses import replace
from functools import partial

from askvit.attacks.black_box.sparse_rs import SparseRS
from askvit.attacks.gradient.gradient_check import CheckPlan, check_gradients
from askvit.attacks.gradient.sparse_round import SparseRound
from askvit.attacks.gradient.successive_halving import HalvingRound
from askvit.attacks.suites.definition import VerdictDefinition, register_verdict
from askvit.attacks.suites.escalation import EscalationPlan, run_escalation
from askvit.attacks.suites.gradient_search import FULL_SCREENING_ROUND, SearchPlan, run_lp_search
from askvit.threat_models.sparse import L0, L1

type RoundTable = tuple[tuple[float, int, int], ...]  # the max_gap, steps and restarts of each round

L1_ASCENT = SparseRound(math.inf, 10, relaxation=3, initial_step_size=0.5, momentum=0.5, noise=2)
L1_ROUNDS = ((0.5, 7, 1), (0.25, 15, 1), (0.17, 20, 2), (0.12, 20, 3), (0.07, 25, 5), (0.04, 25, 8), (0.02, 25, 10))
L0_ASCENT = SparseRound(math.inf, 15, relaxation=7, initial_step_size=1, momentum=0.8, noise=2)
L0_ROUNDS = ((0.6, 12, 1), (0.3, 24, 1), (0.2, 30, 2), (0.12, 30, 4), (0.08, 40, 8), (0.04, 40, 16))
REFINEMENT_ROUNDS = (
    HalvingRound(0.04, 20, initial_step_size=0.3, resume=True),
    HalvingRound(0.04, 1, resume=True),  # a step to the linear maximum, which is exact on a linear model
)
SCREENING_SEARCH = SparseRS(queries=30)
CONFIRMING_SEARCH = SparseRS(queries=150)
L1_MIN_GAIN = 0.01
L0_MIN_GAIN = 0.04  # exchanging one pixel changes even a smooth margin by a few percent of the progress


def _define_verdict(ascent: SparseRound, round_table: RoundTable, min_gain: float) -> VerdictDefinition:
    search_rounds = tuple(
        replace(ascent, max_gap=max_gap, steps=steps, restarts=restarts) for max_gap, steps, restarts in round_table
    )
    search_plan = SearchPlan(FULL_SCREENING_ROUND, search_rounds, REFINEMENT_ROUNDS, max_smooth_gain=math.inf)
    check_plan = CheckPlan(
        local_ascent=replace(ascent, resume=True, noise=0),
        screening_search=SCREENING_SEARCH,
        restarted_ascent=replace(ascent, steps=25, restarts=2),
        confirming_search=CONFIRMING_SEARCH,
        min_gain=min_gain,
    )
    return VerdictDefinition(
        search=partial(run_lp_search, plan=search_plan),
        gradient_free_search=SparseRS().run,
        check=partial(check_gradients, plan=check_plan),
        escalation=partial(run_escalation, plan=EscalationPlan(ascent, SparseRS(), SparseRS())),
    )


register_verdict(L1, _define_verdict(L1_ASCENT, L1_ROUNDS, L1_MIN_GAIN))
register_verdict(L0, _define_verdict(L0_ASCENT, L0_ROUNDS, L0_MIN_GAIN))
