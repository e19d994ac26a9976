//! A mark in a back end's queue, for which the host can wait while later work goes on.

use std::ptr::NonNull;

use crate::{Backend, Device, sys};

/// `None` on a device without events, such as the CPU, which then finishes its work at each mark.
#[derive(Debug)]
pub struct Event(Option<NonNull<sys::ggml_backend_event>>);

// SAFETY: no back end ties an event to the thread that made it.
unsafe impl Send for Event {}

impl Event {
    pub fn new(device: Device) -> Self {
        // SAFETY: the device is live.
        Self(NonNull::new(unsafe {
            sys::ggml_backend_event_new(device.raw())
        }))
    }

    /// Moves the mark to the end of the queue of `backend`, which is one of the event's device.
    pub fn record(&mut self, backend: &Backend) {
        match self.0 {
            // SAFETY: both are live.
            Some(event) => unsafe {
                sys::ggml_backend_event_record(event.as_ptr(), *backend.lock())
            },
            None => backend.synchronize(),
        }
    }

    /// Waits for the work before the mark, if there is a mark.
    pub fn synchronize(&mut self) {
        if let Some(event) = self.0 {
            // SAFETY: the event is live.
            unsafe { sys::ggml_backend_event_synchronize(event.as_ptr()) }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(event) = self.0 {
            // SAFETY: we own the event.
            unsafe { sys::ggml_backend_event_free(event.as_ptr()) }
        }
    }
}
