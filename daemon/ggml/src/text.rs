//! How text, paths and JSON pass to the engine and back.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, sys};

pub fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Error(format!("{path:?} holds a NUL byte")))
}

/// Copies a C string; null becomes the empty string.
///
/// # Safety
/// `text` is null or NUL-terminated.
pub unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

/// Runs a call of the shim, and returns its result with the text that it gave.
pub fn with_sink<T>(call: impl FnOnce(sys::berth_text_sink, *mut c_void) -> T) -> (T, String) {
    unsafe extern "C" fn keep(user: *mut c_void, text: *const c_char, length: usize) {
        // SAFETY: `user` is the address of the `String` below, and the shim passes `length` bytes.
        unsafe {
            *user.cast::<String>() =
                String::from_utf8_lossy(std::slice::from_raw_parts(text.cast(), length)).into()
        }
    }
    let mut text = String::new();
    (call(Some(keep), (&raw mut text).cast()), text)
}

pub fn to_json(value: &impl Serialize) -> CString {
    let json = serde_json::to_vec(value).expect("every key is a string");
    CString::new(json).expect("JSON escapes NUL")
}

/// What a call gave: JSON if it succeeded, and else the cause.
pub fn from_json<T: DeserializeOwned>((succeeded, text): (bool, String)) -> Result<T> {
    if !succeeded {
        return Err(Error(text.trim().into()));
    }
    serde_json::from_str(&text).map_err(|error| Error(error.to_string()))
}
