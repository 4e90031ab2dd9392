//! Large matmuls, through cuBLASLt.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtEpilogue_t as Epilogue, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulMatrixScale_t as Scaling, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as Layout,
};

use super::driver::{Address, Gpu, Stream, missing_library};
use super::memory::Memory;
use super::releases::{self, Release, of_number};
use crate::core::{Dtype, Error, Result};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The first release with [`Scales`], which only Hopper has.
pub(crate) const SCALED_VERSION: Release = (12, 9);
/// How many of its suggestions are tuned among.
pub(crate) const MOST_ALGORITHMS: usize = 8;
/// `CUBLAS_OP_T`, which cuBLASLt shares with cuBLAS.
const TRANSPOSED: u32 = 1;

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        Self::Device(format!("cuBLASLt failed: {:?}", error.0))
    }
}

/// The library's version, as major and minor.
pub(crate) fn version() -> Result<Release> {
    release().map(of_number)
}

/// The same as one number, with the patch.
pub(crate) fn release() -> Result<usize> {
    // SAFETY: this only tries to load NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library(
            "libcublasLt.so",
            "CUDA 12 or 13, or pip's nvidia-cublas",
        ));
    }
    // SAFETY: the library is present.
    Ok(unsafe { sys::cublasLtGetVersion() })
}

/// Rows in device memory.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub address: Address,
    pub dtype: Dtype,
    pub rows: usize,
    pub width: usize,
    pub pitch: usize,
    /// Elements from one batch's rows to the next's.
    pub batch_stride: usize,
}

/// `out = x * weight^T + bias`.
pub(crate) struct Gemm {
    pub x: Rows,
    pub weight: Rows,
    pub bias: Option<Address>,
    pub out: Rows,
    pub batches: usize,
    /// Whether the result goes through GELU, in its form with `tanh`.
    pub gelu: bool,
    /// With these, `x` and `weight` are FP8.
    pub scales: Option<Scales>,
    /// Which of the library's suggestions to take. Past the last, the first.
    pub algorithm: usize,
}

/// In f32: one for each row, or for each block of 128 x 128 weights and of 128 inputs.
#[derive(Clone, Copy)]
pub(crate) struct Scales {
    pub of_blocks: bool,
    pub weight: Address,
    pub x: Address,
}

pub(crate) struct Blas {
    gpu: Arc<Gpu>,
    handle: sys::cublasLtHandle_t,
    /// One for the main stream, and one for any other.
    workspaces: Memory,
}

// SAFETY: a cuBLASLt handle may be used from any thread that has bound its context.
unsafe impl Send for Blas {}

/// One of cuBLASLt's descriptors, and the function that destroys it.
struct Descriptor<T: Copy>(T, unsafe fn(T) -> Result<(), CublasError>);

impl<T: Copy> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor was created once, and is destroyed once. That only frees host
        // memory, so it cannot fail.
        let _ = unsafe { self.1(self.0) };
    }
}

/// cuBLASLt is column-major, so it sees `out^T = weight * x^T`.
struct Problem {
    weight: Descriptor<sys::cublasLtMatrixLayout_t>,
    x: Descriptor<sys::cublasLtMatrixLayout_t>,
    out: Descriptor<sys::cublasLtMatrixLayout_t>,
    matmul: Descriptor<sys::cublasLtMatmulDesc_t>,
    preferences: Descriptor<sys::cublasLtMatmulPreference_t>,
}

impl Problem {
    fn new(gemm: &Gemm) -> Result<Self> {
        let factor = |rows| layout(rows, gemm.batches, gemm.scales.is_some());
        Ok(Self {
            weight: factor(gemm.weight)?,
            x: factor(gemm.x)?,
            out: layout(gemm.out, gemm.batches, false)?,
            matmul: matmul(gemm)?,
            preferences: preferences(gemm)?,
        })
    }
}

impl Blas {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        releases::blas()?;
        let workspaces = Memory::zeroed(gpu, 2 * WORKSPACE_BYTES)?;
        Ok(Self {
            gpu: gpu.clone(),
            handle: result::create_handle()?,
            workspaces,
        })
    }

    pub fn algorithms(&self, gemm: &Gemm) -> Result<usize> {
        Ok(self.suggest(&Problem::new(gemm)?, MOST_ALGORITHMS)?.len())
    }

    /// At least one, and first what the library expects to be quickest.
    fn suggest(&self, problem: &Problem, most: usize) -> Result<Vec<sys::cublasLtMatmulAlgo_t>> {
        let (mut found, mut count) = (Vec::with_capacity(most), 0);
        // SAFETY: the descriptors are alive. The library fills `count` results, at most `most`.
        unsafe {
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                problem.matmul.0,
                problem.weight.0,
                problem.x.0,
                problem.out.0,
                problem.out.0,
                problem.preferences.0,
                most as i32,
                found.as_mut_ptr(),
                &mut count,
            )
            .result()?;
            found.set_len(count as usize);
        }
        found.retain(|result| result.state.result().is_ok());
        if found.is_empty() {
            return Err(CublasError(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED).into());
        }
        Ok(found.iter().map(|result| result.algo).collect())
    }

    pub fn launch(&self, gemm: &Gemm, stream: Stream) -> Result<()> {
        let skipped = if stream == self.gpu.stream {
            0
        } else {
            WORKSPACE_BYTES
        };
        let problem = Problem::new(gemm)?;
        let most = if gemm.algorithm == 0 {
            1
        } else {
            MOST_ALGORITHMS
        };
        let algorithms = self.suggest(&problem, most)?;
        let Problem {
            weight,
            x,
            out,
            matmul,
            ..
        } = &problem;
        let pointer = |address: Address| address as *mut std::ffi::c_void;
        // SAFETY: the descriptors are alive, and describe buffers that the plan has allocated.
        unsafe {
            Ok(result::matmul(
                self.handle,
                matmul.0,
                ptr::from_ref(&1f32).cast(),
                ptr::from_ref(&0f32).cast(),
                pointer(gemm.weight.address),
                weight.0,
                pointer(gemm.x.address),
                x.0,
                pointer(gemm.out.address),
                out.0,
                pointer(gemm.out.address),
                out.0,
                algorithms.get(gemm.algorithm).unwrap_or(&algorithms[0]),
                pointer(self.workspaces.address + skipped as u64),
                WORKSPACE_BYTES,
                stream.cast(),
            )?)
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { result::destroy_handle(self.handle) }?));
    }
}

fn layout(
    rows: Rows,
    batches: usize,
    is_fp8: bool,
) -> Result<Descriptor<sys::cublasLtMatrixLayout_t>> {
    let dtype = match rows.dtype {
        _ if is_fp8 => sys::cudaDataType::CUDA_R_8F_E4M3,
        Dtype::F32 => sys::cudaDataType::CUDA_R_32F,
        Dtype::Bf16 => sys::cudaDataType::CUDA_R_16BF,
        Dtype::F16 => sys::cudaDataType::CUDA_R_16F,
    };
    let layout = result::create_matrix_layout(
        dtype,
        rows.width as u64,
        rows.rows as u64,
        rows.pitch as i64,
    )?;
    let descriptor = Descriptor(layout, result::destroy_matrix_layout);
    // SAFETY: the descriptor is alive, and the size is that of the value.
    let set = |attribute, value: &[u8]| unsafe {
        result::set_matrix_layout_attribute(layout, attribute, value.as_ptr().cast(), value.len())
    };
    if batches > 1 {
        set(
            Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
            &(batches as i32).to_ne_bytes(),
        )?;
        set(
            Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            &(rows.batch_stride as i64).to_ne_bytes(),
        )?;
    }
    Ok(descriptor)
}

/// Sums in true f32: TF32 would need another compute type.
fn matmul(gemm: &Gemm) -> Result<Descriptor<sys::cublasLtMatmulDesc_t>> {
    let created = result::create_matmul_desc(
        sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
        sys::cudaDataType::CUDA_R_32F,
    )?;
    let matmul = Descriptor(created, result::destroy_matmul_desc);
    // SAFETY: the descriptor is alive, and the size is that of the value.
    let set = |setting, value: &[u8]| unsafe {
        result::set_matmul_desc_attribute(created, setting, value.as_ptr().cast(), value.len())
    };
    set(
        Setting::CUBLASLT_MATMUL_DESC_TRANSA,
        &TRANSPOSED.to_ne_bytes(),
    )?;
    if let Some(Scales {
        of_blocks,
        weight,
        x,
    }) = gemm.scales
    {
        let modes = match of_blocks {
            true => [
                Scaling::CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F,
                Scaling::CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
            ],
            false => [Scaling::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; 2],
        };
        set(
            Setting::CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
            &(modes[0] as u32).to_ne_bytes(),
        )?;
        set(
            Setting::CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
            &(modes[1] as u32).to_ne_bytes(),
        )?;
        set(
            Setting::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            &weight.to_ne_bytes(),
        )?;
        set(
            Setting::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
            &x.to_ne_bytes(),
        )?;
    }
    let epilogue = match (gemm.bias, gemm.gelu) {
        (None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
        (None, true) => Epilogue::CUBLASLT_EPILOGUE_GELU,
        (Some(_), false) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
        (Some(_), true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
    };
    set(
        Setting::CUBLASLT_MATMUL_DESC_EPILOGUE,
        &(epilogue as u32).to_ne_bytes(),
    )?;
    if let Some(bias) = gemm.bias {
        set(
            Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
            &bias.to_ne_bytes(),
        )?;
        if gemm.batches > 1 {
            set(
                Setting::CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE,
                &(gemm.out.width as i64).to_ne_bytes(),
            )?;
        }
    }
    Ok(matmul)
}

fn preferences(gemm: &Gemm) -> Result<Descriptor<sys::cublasLtMatmulPreference_t>> {
    let preferences = Descriptor(result::create_matmul_pref()?, result::destroy_matmul_pref);
    // SAFETY: the descriptor is alive, and the size is that of the value.
    let set = |preference, value: &[u8]| unsafe {
        result::set_matmul_pref_attribute(
            preferences.0,
            preference,
            value.as_ptr().cast(),
            value.len(),
        )
    };
    set(
        Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
        &(WORKSPACE_BYTES as u64).to_ne_bytes(),
    )?;
    // Rows start inside a buffer where they are a view, or a later batch.
    for (preference, rows) in [
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            gemm.weight,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            gemm.x,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            gemm.out,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            gemm.out,
        ),
    ] {
        let step = (gemm.batches > 1).then_some(rows.batch_stride * rows.dtype.size());
        let starts = rows.address | step.unwrap_or(0) as u64;
        set(
            preference,
            &(1u32 << starts.trailing_zeros().min(8)).to_ne_bytes(),
        )?;
    }
    // A matmul that is split by depth must not round its partial sums.
    let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    set(
        Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        &in_f32.to_ne_bytes(),
    )?;
    Ok(preferences)
}
