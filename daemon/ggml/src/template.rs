//! The model's own chat template.

use std::ffi::{CString, c_char, c_void};
use std::ptr::NonNull;

use crate::{Error, Model, Result, sys};

#[derive(Debug)]
pub struct Template(NonNull<sys::berth_template>);

// SAFETY: the parsed template is owned data, tied to no thread.
unsafe impl Send for Template {}

unsafe extern "C" fn keep(user: *mut c_void, text: *const c_char, length: usize) {
    // SAFETY: `user` is the address of a `String` below, and the shim passes `length` bytes.
    unsafe {
        *user.cast::<String>() =
            String::from_utf8_lossy(std::slice::from_raw_parts(text.cast(), length)).into()
    }
}

impl Template {
    pub fn of(model: &Model) -> Result<Self> {
        // SAFETY: the model is live, and a null name asks for its default template.
        if unsafe { sys::llama_model_chat_template(model.raw(), std::ptr::null()) }.is_null() {
            // The engine would take ChatML without a word, whatever the model was trained on.
            return Err(Error("the model's file has no chat template".into()));
        }
        let mut cause = String::new();
        // SAFETY: the model is live, and the template keeps no pointer to it or to `cause`.
        let raw =
            unsafe { sys::berth_template_new(model.raw(), Some(keep), (&raw mut cause).cast()) };
        NonNull::new(raw)
            .map(Self)
            .ok_or_else(|| Error(format!("the model's chat template does not parse: {cause}")))
    }

    /// The prompt for OpenAI's list of messages, up to where the assistant's answer starts.
    pub fn render(&self, messages: &serde_json::Value) -> Result<String> {
        let messages = CString::new(messages.to_string()).expect("JSON escapes NUL");
        let mut text = String::new();
        // SAFETY: the template is live, and both arguments outlive the call.
        let rendered = unsafe {
            sys::berth_template_render(
                self.0.as_ptr(),
                messages.as_ptr(),
                Some(keep),
                (&raw mut text).cast(),
            )
        };
        if rendered {
            Ok(text)
        } else {
            Err(Error(format!(
                "the model's chat template refuses these messages: {}",
                text.trim()
            )))
        }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: we own the template.
        unsafe { sys::berth_template_free(self.0.as_ptr()) }
    }
}
