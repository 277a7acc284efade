//! A signal or a wait that a program has come to.

use std::time::{Duration, Instant};

use exla_graph::Effect;
use exla_ipc::Pad;
use exla_ipc::protocol::{Change, Condition};

use crate::error::{Error, Result, refuse};
use crate::program::callback::Run;
use crate::sharing::state;

pub struct Signal {
    /// The pads of the stack that are still to do, last first, each with the position of its word.
    left: Vec<(Pad, usize)>,
    index: Vec<i64>,
    condition: Condition,
    change: Change,
    timeout: Duration,
    start: Instant,
}

impl Signal {
    /// `numbers` are the index, the awaited value and the new value.
    pub fn new(effect: Effect, pads: &[Pad], numbers: &[i64]) -> Result<Self> {
        let (Effect::Signal { condition, change, timeout_ms }, &[ref index @ .., awaited, value]) =
            (effect, numbers)
        else {
            refuse!("a signal needs its values")
        };
        let locate = |pad: &Pad| Ok((pad.clone(), state::slot_of(pad, index)?));
        Ok(Self {
            left: pads.iter().rev().map(locate).collect::<Result<_>>()?,
            index: index.into(),
            condition: match condition {
                exla_graph::Condition::Always => Condition::Always,
                exla_graph::Condition::Equal => Condition::Equal(awaited as u32),
                exla_graph::Condition::AtLeast => Condition::AtLeast(awaited as u32),
            },
            change: match change {
                exla_graph::Change::None => Change::None,
                exla_graph::Change::Set => Change::Set(value as u32),
                exla_graph::Change::Add => Change::Add(value as u32),
            },
            timeout: timeout_ms.map_or(Duration::MAX, Duration::from_millis),
            start: Instant::now(),
        })
    }

    /// Does what it can without waiting, and says whether that was all.
    pub fn attempt(&mut self) -> bool {
        let is_done =
            |(pad, at): &mut (Pad, usize)| pad.attempt(*at, self.condition, self.change).is_some();
        while self.left.pop_if(is_done).is_some() {}
        self.left.is_empty()
    }

    pub fn time_left(&self) -> Result<Duration> {
        let waited = self.start.elapsed();
        let left = self.timeout.checked_sub(waited).filter(|left| !left.is_zero());
        left.ok_or_else(|| Error::Timeout { index: self.index.clone(), waited })
    }

    /// Blocks until it is done.
    pub fn finish(mut self, run: &Run) -> Result<()> {
        const LOOK_AGAIN: Duration = Duration::from_millis(50);
        if exla_ipc::spin(|| self.attempt()) {
            return Ok(());
        }
        exla_kernels::without_core(|| {
            while let Some((pad, at)) = self.left.last() {
                pad.sleep(*at, self.condition, self.time_left()?.min(LOOK_AGAIN));
                run.check()?;
                exla_ipc::spin(|| self.attempt());
            }
            Ok(())
        })
    }
}
