//! From CUDA source to a cubin. A cubin, unlike PTX, also loads under a driver older than NVRTC.
#![allow(unsafe_code)]

use std::ffi::CString;

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use super::driver::missing_library;
use super::releases::Release;
use crate::core::{Error, Result};

impl From<NvrtcError> for Error {
    fn from(error: NvrtcError) -> Self {
        Self::Device(format!("NVRTC failed: {:?}", error.0))
    }
}

/// The library's version, as major and minor.
pub(crate) fn version() -> Result<Release> {
    // SAFETY: this only tries to load NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library(
            "libnvrtc.so",
            "CUDA 12.5 or later, or pip's nvidia-cuda-nvrtc",
        ));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is present, and the pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
    Ok((major as usize, minor as usize))
}

/// The compute capabilities that the library compiles for, as in `sm_90`.
pub(crate) fn architectures() -> Result<Vec<usize>> {
    version()?;
    let mut count = 0;
    // SAFETY: the library is present, and the pointer is to a live integer.
    unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result()?;
    let mut known = vec![0; count as usize];
    // SAFETY: the list has the length that NVRTC asked for.
    unsafe { sys::nvrtcGetSupportedArchs(known.as_mut_ptr()) }.result()?;
    Ok(known.into_iter().map(|sm| sm as usize).collect())
}

pub(crate) fn options(sm: usize) -> Vec<String> {
    let hopper_only = if sm == 90 { "a" } else { "" };
    let architecture = format!("--gpu-architecture=sm_{sm}{hopper_only}");
    vec![
        architecture,
        "--std=c++17".into(),
        "--device-as-default-execution-space".into(),
    ]
}

/// The cubin, and what the compiler had to say about it.
pub(crate) fn compile(source: &str, options: &[String]) -> Result<(Vec<u8>, String)> {
    let (major, minor) = version()?;
    let source = CString::new(source).map_err(|error| Error::Device(error.to_string()))?;
    let program = result::create_program(&source, None)?;
    // SAFETY: the program is destroyed last, and each buffer has the size that NVRTC asked for.
    unsafe {
        let cubin = result::compile_program(program, options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())
                .result()
                .map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        result::destroy_program(program)?;
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
        let log = log.trim_end_matches(['\0', '\n']);
        cubin.map(|cubin| (cubin, log.to_owned())).map_err(|_| {
            Error::Device(format!(
                "NVRTC {major}.{minor} cannot compile a kernel with {options:?}:\n{log}"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn compiles_to_machine_code_and_not_to_ptx() {
        let (cubin, _) = super::compile(
            "extern \"C\" __global__ void nothing() {}",
            &super::options(90),
        )
        .unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
    }
}
