//! Whether GPUs are joined by NVLink, which only NVML tells.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;

use super::symbols::functions;

type Status = c_int;
type Device = *mut c_void;
/// Both `NVML_SUCCESS` and `NVML_P2P_STATUS_OK`.
const OK: Status = 0;
/// `NVML_P2P_CAPS_INDEX_NVLINK`.
const NVLINK: c_int = 2;

functions! {
    init = "nvmlInit_v2" () -> Status;
    shutdown = "nvmlShutdown" () -> Status;
    by_uuid = "nvmlDeviceGetHandleByUUID" (*const c_char, *mut Device) -> Status;
    p2p_status = "nvmlDeviceGetP2PStatus" (Device, Device, c_int, *mut Status) -> Status;
}

/// Whether one GPU has NVLink to each of the others, or `None` if NVML cannot say.
pub(crate) fn has_nvlink(own: [u8; 16], others: &[[u8; 16]]) -> Option<bool> {
    // SAFETY: this only loads NVIDIA's library.
    let api = Api::find(unsafe { Library::new("libnvidia-ml.so.1") }.ok()?).ok()?;
    // SAFETY: it takes no arguments.
    (unsafe { (api.init)() } == OK).then_some(())?;
    let device = |uuid| {
        let (name, mut device) = (CString::new(name(uuid)).ok()?, ptr::null_mut());
        // SAFETY: NVML is initialised, and the pointers are to a C string and a live handle.
        (unsafe { (api.by_uuid)(name.as_ptr(), &mut device) } == OK).then_some(device)
    };
    let is_linked = |own, other| {
        let (other, mut status) = (device(other)?, OK);
        // SAFETY: NVML has just returned both devices, and the pointer is to a live integer.
        (unsafe { (api.p2p_status)(own, other, NVLINK, &mut status) } == OK).then_some(status == OK)
    };
    let all = |own| {
        others
            .iter()
            .try_fold(true, |all, &other| Some(is_linked(own, other)? && all))
    };
    let answer = device(own).and_then(all);
    // SAFETY: no handle is used after this.
    unsafe { (api.shutdown)() };
    answer
}

fn name(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!(
        "GPU-{}",
        [0..8, 8..12, 12..16, 16..20, 20..32]
            .map(|part| &hex[part])
            .join("-")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn nvml_finds_a_card_by_the_drivers_uuid() {
        let own = crate::cuda::sys::driver::cards().unwrap()[0].uuid;
        assert_eq!(has_nvlink(own, &[]), Some(true));
        assert_eq!(has_nvlink(own, &[[0; 16]]), None);
    }
}
