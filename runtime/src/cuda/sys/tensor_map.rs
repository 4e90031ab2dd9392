//! Describes a tensor to Hopper's TMA.
#![allow(unsafe_code)]

use cudarc::driver::sys;

use super::driver::Address;
use crate::core::Result;

/// The elements in a row of a box: 128 bytes, which the engine swizzles as wgmma expects.
pub(crate) const LINE: usize = 64;
const ELEMENT_BYTES: usize = 2;

/// Rows of 16-bit elements, each of which starts on 16 bytes.
#[derive(Clone, Debug)]
pub(crate) struct TensorMap {
    pub address: Address,
    pub width: usize,
    /// What numbers the rows, innermost first.
    pub dimensions: Vec<Dimension>,
}

/// For a kernel that also runs on cards that have no TMA, and cannot describe a tensor to it.
pub(crate) struct OptionalMap(pub Option<TensorMap>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dimension {
    pub size: usize,
    /// In elements.
    pub stride: usize,
    /// How much of it one copy takes.
    pub in_box: usize,
}

impl TensorMap {
    /// What a kernel takes as its parameter.
    pub fn encode(&self) -> Result<sys::CUtensorMap> {
        let (mut sizes, mut strides, mut boxes) =
            (vec![self.width as u64], vec![], vec![LINE as u32]);
        for dimension in &self.dimensions {
            sizes.push(dimension.size as u64);
            strides.push((dimension.stride * ELEMENT_BYTES) as u64);
            boxes.push(dimension.in_box as u32);
        }
        let mut map = sys::CUtensorMap { opaque: [0; _] };
        // SAFETY: the map is ours to fill, and each list has the length that the rank calls for.
        let encoded = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                sizes.len() as u32,
                self.address as _,
                sizes.as_ptr(),
                strides.as_ptr(),
                boxes.as_ptr(),
                vec![1; sizes.len()].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        Ok(encoded.result().map(|()| map)?)
    }
}
