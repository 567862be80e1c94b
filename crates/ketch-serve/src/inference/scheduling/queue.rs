//! The requests that wait for one model, and which thread takes which.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use ketch::Tensor;
use tokio::sync::oneshot;

use super::joining::RowShapes;
use crate::inference::refusal::{Refusal, refuse};

/// For how many shapes it is remembered whether they can be joined.
const MOST_VERDICTS: usize = 4096;
/// How long a worker looks for the next request before it sleeps. Waking it can take as long as a small model's run.
const POLLING_TIME: Duration = Duration::from_millis(1);

pub(super) struct Job {
    pub inputs: Vec<Tensor>,
    /// Its rows and their shapes, unless it must run alone.
    pub rows: Option<(usize, Arc<RowShapes>)>,
    pub arrived: Instant,
    /// For each device, whether it has been found to have no plan for this.
    pub lacks_plan: Vec<bool>,
    /// Whether it has run out of memory once, after all that could be freed for it on that thread.
    pub has_run_short: bool,
    /// Set once its client has gone, or its time is up.
    pub is_abandoned: Arc<AtomicBool>,
    pub reply: oneshot::Sender<Result<Vec<Tensor>, Refusal>>,
}

/// Requests that are out of the queue, to run as one.
pub(super) struct Batch {
    pub jobs: Vec<Job>,
    /// The queue's count when they were taken.
    new_plans: usize,
}

/// Work for a device's compiling thread.
pub(super) enum Task {
    /// One request.
    Answer(Batch),
    /// A run on these inputs, for the sake of its plan.
    WarmUp(Vec<Tensor>),
    /// Whether requests of these shapes can be joined.
    Examine(Arc<RowShapes>),
}

#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub most_waiting: usize,
    pub most_rows: usize,
    /// How long a request waits for others to join it.
    pub most_wait: Duration,
}

#[derive(Default)]
struct State {
    /// The oldest first.
    jobs: VecDeque<Job>,
    /// For each device. There is room for one, since whatever asked for it will ask again.
    warm_ups: Vec<Option<Vec<Tensor>>>,
    to_examine: Option<Arc<RowShapes>>,
    can_join: HashMap<Arc<RowShapes>, bool>,
    /// How many times there has been a new plan, and how many times resting workers have been called back.
    new_plans: usize,
    recalls: usize,
    /// Whether a worker is polling for the next request, which then needs to wake none.
    is_polled: bool,
    is_closed: bool,
}

pub(super) struct Queue {
    pub rules: Rules,
    state: Mutex<State>,
    /// How many requests have come.
    pushes: AtomicUsize,
    for_workers: Condvar,
    for_compilers: Condvar,
    for_resting: Condvar,
}

impl Job {
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed)
    }

    fn has_no_plan(&self) -> bool {
        self.lacks_plan.iter().all(|&lacks| lacks)
    }
}

impl Queue {
    pub fn new(rules: Rules, devices: usize) -> Self {
        let state = State { warm_ups: vec![None; devices], ..State::default() }.into();
        let (pushes, for_workers, for_compilers, for_resting) = Default::default();
        Self { rules, state, pushes, for_workers, for_compilers, for_resting }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn len(&self) -> usize {
        self.state().jobs.len()
    }

    pub fn push(&self, job: Job) -> Result<(), Refusal> {
        let (mut state, most) = (self.state(), self.rules.most_waiting);
        // Those that wait for a compilation count apart, so that they cannot keep out the ones that have a plan.
        if state.jobs.len() >= most && state.jobs.iter().filter(|job| !job.has_no_plan()).count() >= most {
            return refuse!(StatusCode::SERVICE_UNAVAILABLE, "the model's queue is at the limit queue={most}");
        }
        state.jobs.push_back(job);
        self.pushes.fetch_add(1, Ordering::Relaxed);
        let is_awaited = state.is_polled && state.jobs.len() == 1;
        drop(state);
        if !is_awaited {
            self.for_workers.notify_one();
        }
        Ok(())
    }

    /// Puts back requests that were taken and not answered.
    pub fn put_back(&self, Batch { jobs, new_plans }: Batch) {
        let (mut state, most) = (self.state(), self.rules.most_waiting);
        for mut job in jobs {
            // What it lacked may have come while it was out of the queue.
            if new_plans != state.new_plans {
                job.lacks_plan.fill(false);
            }
            if job.has_no_plan() && state.jobs.iter().filter(|job| job.has_no_plan()).count() >= most {
                let refusal = refuse!(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the requests that wait for a compilation are at the limit queue={most}"
                );
                _ = job.reply.send(refusal);
            } else {
                let place = state.jobs.partition_point(|other| other.arrived < job.arrived);
                state.jobs.insert(place, job);
            }
        }
        self.wake_all();
    }

    pub fn drop_abandoned(&self) {
        self.state().jobs.retain(|job| !job.is_abandoned());
    }

    pub fn ask_for_warm_up(&self, device: usize, inputs: Vec<Tensor>) {
        self.state().warm_ups[device].get_or_insert(inputs);
        self.for_compilers.notify_all();
    }

    pub fn note_verdict(&self, shapes: Arc<RowShapes>, can_join: bool) {
        let mut state = self.state();
        if state.can_join.len() == MOST_VERDICTS {
            state.can_join.clear();
        }
        state.can_join.insert(shapes, can_join);
    }

    /// After a compilation, which may serve any request that lacked a plan.
    pub fn note_new_plan(&self, device: usize) {
        let mut state = self.state();
        state.new_plans += 1;
        state.jobs.iter_mut().for_each(|job| job.lacks_plan[device] = false);
        self.for_workers.notify_all();
    }

    /// Keeps a worker from work for a while, or until it is recalled.
    pub fn rest(&self, batch: Batch, time: Duration) {
        let recalls = self.state().recalls;
        self.put_back(batch);
        let goes_on = |state: &mut State| state.recalls == recalls && !state.is_closed;
        drop(self.for_resting.wait_timeout_while(self.state(), time, goes_on));
    }

    pub fn recall_workers(&self) {
        self.state().recalls += 1;
        self.for_resting.notify_all();
    }

    /// Ends the threads. Nothing waits for an answer by then.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.recall_workers();
        self.wake_all();
    }

    fn wake_all(&self) {
        self.for_workers.notify_all();
        self.for_compilers.notify_all();
    }

    /// Waits for a worker's next request, with any that can join it. There are none once it is closed.
    pub fn next_batch(&self, device: usize) -> Option<Batch> {
        let mut state = self.state();
        if state.jobs.is_empty() && !state.is_polled {
            state = self.poll(state);
        }
        while !state.is_closed {
            state = match self.choose(&mut state, device) {
                Ok(positions) => {
                    let mut jobs: Vec<_> = positions.iter().rev().filter_map(|&at| state.jobs.remove(at)).collect();
                    jobs.reverse();
                    // This worker may have been the one that watched the clock for others.
                    if !state.jobs.is_empty() {
                        self.for_workers.notify_one();
                    }
                    return Some(Batch { jobs, new_plans: state.new_plans });
                }
                Err(None) => self.for_workers.wait(state).unwrap_or_else(PoisonError::into_inner),
                Err(Some(left)) => self.for_workers.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0,
            };
        }
        None
    }

    /// Stays awake for a moment, or until a request comes.
    fn poll<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let (before, start) = (self.pushes.load(Ordering::Relaxed), Instant::now());
        state.is_polled = true;
        drop(state);
        while self.pushes.load(Ordering::Relaxed) == before && start.elapsed() < POLLING_TIME {
            thread::yield_now();
        }
        let mut state = self.state();
        state.is_polled = false;
        state
    }

    /// The positions of a batch that is due, or else how long it is until one will be.
    fn choose(&self, state: &mut State, device: usize) -> Result<Vec<usize>, Option<Duration>> {
        let Rules { most_rows, most_wait, .. } = self.rules;
        let State { jobs, can_join, to_examine, .. } = state;
        let candidates = || jobs.iter().enumerate().filter(|(_, job)| !job.lacks_plan[device]);
        let (mut not_due, mut soonest) = (Vec::new(), None);
        for (position, job) in candidates() {
            let Some((_, shapes)) = &job.rows else { return Ok(vec![position]) };
            if not_due.contains(&shapes) {
                continue;
            }
            let alike = candidates().filter_map(|(position, other)| {
                other.rows.as_ref().filter(|rows| rows.1 == *shapes).map(|rows| (position, rows.0))
            });
            match can_join.get(shapes) {
                Some(true) => (),
                Some(false) => return Ok(vec![position]),
                None => {
                    if !most_wait.is_zero() || alike.count() > 1 {
                        to_examine.get_or_insert_with(|| shapes.clone());
                        self.for_compilers.notify_one();
                    }
                    return Ok(vec![position]);
                }
            }
            let (mut batch, mut rows) = (Vec::new(), 0);
            for (position, own) in alike {
                rows += own;
                batch.extend((rows <= most_rows).then_some(position));
                if rows >= most_rows {
                    return Ok(batch);
                }
            }
            match most_wait.checked_sub(job.arrived.elapsed()).filter(|left| !left.is_zero()) {
                None => return Ok(batch),
                left => soonest = soonest.or(left),
            }
            not_due.push(shapes);
        }
        Err(soonest)
    }

    /// Waits for work for a device's compiling thread.
    pub fn next_task(&self, device: usize) -> Option<Task> {
        let mut state = self.state();
        while !state.is_closed {
            let waiting = state.jobs.iter().position(Job::has_no_plan);
            let job = waiting.and_then(|position| state.jobs.remove(position));
            let task = job.map(|job| Task::Answer(Batch { jobs: vec![job], new_plans: state.new_plans }));
            let task = task.or_else(|| state.warm_ups[device].take().map(Task::WarmUp));
            let unknown =
                |state: &mut State| state.to_examine.take().filter(|shapes| !state.can_join.contains_key(shapes));
            if let Some(task) = task.or_else(|| unknown(&mut state).map(Task::Examine)) {
                return Some(task);
            }
            state = self.for_compilers.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}
