//! The passes between a plan and a device.

use super::{Error, Placement, Result, Schedule, early, race, validate};
use crate::plan::Plan;

/// A plan with its streams and addresses decided. It prints as text.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The plan.
    pub plan: Plan,
    /// Its streams and events.
    pub schedule: Schedule,
    /// Its buffers' offsets.
    pub placement: Placement,
}

impl Layout {
    /// Schedules a plan on at most `streams` streams, places its buffers, and checks that nothing races.
    pub fn new(mut plan: Plan, streams: usize) -> Result<Self> {
        validate::plan(&plan)?;
        let schedule = Schedule::new(&plan, streams);
        early::restrict(&mut plan, &schedule);
        let placement = Placement::new(&plan, &schedule);
        let layout = Self { plan, schedule, placement };
        race::check(&layout).map_err(|hazard| Error::Plan(hazard.describe(&layout.plan)))?;
        Ok(layout)
    }
}
