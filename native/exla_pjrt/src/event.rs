use crate::api::Api;
use crate::{Result, sys};

/// Blocks until `event` has happened, and destroys it.
///
/// # Safety
/// `event` must be null, or an event of `api` that the caller owns.
pub(crate) unsafe fn wait(api: Api, event: *mut sys::PJRT_Event) -> Result<()> {
    if event.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let outcome = call!(api, PJRT_Event_Await, PJRT_Event_Await_Args { event });
        call!(api, PJRT_Event_Destroy, PJRT_Event_Destroy_Args { event })?;
        outcome.map(drop)
    }
}
