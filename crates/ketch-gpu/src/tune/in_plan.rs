//! The last stage of tuning, which times whole plans that differ in one kind of step.

use std::time::Duration;

use crate::Result;

/// Candidates of each kind that are timed inside the plan, besides the cost model's own.
const FINALISTS: usize = 12;

/// Times the plan that has these candidates, one for each kind. Candidate zero is the cost model's.
type Timer<'a> = &'a dyn Fn(&[usize]) -> Result<Duration>;
/// Is told a kind, with its finalists and their times.
type Reporter<'a> = &'a dyn Fn(usize, &[(usize, Duration)]);

/// A candidate for each kind, from their rankings when timed alone.
pub(crate) fn winners(rankings: &[Vec<usize>], time: Timer<'_>, report: Reporter<'_>) -> Result<Vec<usize>> {
    let mut picks: Vec<_> = rankings.iter().map(|ranking| ranking[0]).collect();
    for (kind, ranking) in rankings.iter().enumerate().filter(|(_, ranking)| ranking.len() > 1) {
        let finalists = ranking.iter().enumerate().filter(|&(rank, &candidate)| rank < FINALISTS || candidate == 0);
        let plans: Vec<_> =
            finalists.map(|(_, &candidate)| [&picks[..kind], &[candidate], &picks[kind + 1..]].concat()).collect();
        let times = there_and_back(&plans, time)?;
        report(kind, &plans.iter().map(|plan| plan[kind]).zip(times.iter().copied()).collect::<Vec<_>>());
        picks = quickest(plans, times);
    }
    // Neighbours affect each other, so changing one kind at a time can end short of the untuned plan.
    let plans = vec![vec![0; picks.len()], picks];
    let times = there_and_back(&plans, time)?;
    Ok(quickest(plans, times))
}

/// In both orders, so that no plan gains from the clock's drifting as the GPU nears its limit of power.
fn there_and_back(plans: &[Vec<usize>], time: Timer<'_>) -> Result<Vec<Duration>> {
    let mut times = vec![Duration::ZERO; plans.len()];
    for position in (0..plans.len()).chain((0..plans.len()).rev()) {
        times[position] += time(&plans[position])? / 2;
    }
    Ok(times)
}

fn quickest(plans: Vec<Vec<usize>>, times: Vec<Duration>) -> Vec<usize> {
    times.into_iter().zip(plans).min().unwrap_or_default().1
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn winners_by(rankings: &[Vec<usize>], microseconds: impl Fn(&[usize]) -> u64) -> Vec<usize> {
        winners(rankings, &|picks| Ok(Duration::from_micros(microseconds(picks))), &|_, _| ()).unwrap()
    }

    #[test]
    fn a_slowing_clock_favours_no_candidate() {
        let drift = Cell::new(0);
        let time = |picks: &[usize]| drift.replace(drift.get() + 10) + [100, 100, 98][picks[0]];
        assert_eq!(winners_by(&[vec![0, 1, 2]], time), [2]);
    }

    #[test]
    fn the_cost_models_pick_is_a_finalist_however_it_ranks_alone() {
        let time = |picks: &[usize]| 100 + 5 * u64::from(picks[0] != 0) - 9 * picks[1] as u64;
        assert_eq!(winners_by(&[(0..40).rev().collect(), vec![0, 1]], time), [0, 1]);
    }

    #[test]
    fn the_untuned_plan_wins_where_no_single_change_leads_to_it() {
        let time = |picks: &[usize]| [[70, 90], [90, 80]][picks[0]][picks[1]];
        assert_eq!(winners_by(&[vec![1, 0], vec![1, 0]], time), [0, 0]);
    }
}
