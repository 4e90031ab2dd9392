//! Kernel parameters and the structs in device memory, each declared once for Rust and for CUDA.
//!
//! Rust fills in fields by name, and the kernel reads them by name, so no order can be wrong.

use std::borrow::Cow;

use crate::cuda::sys::Argument;

pub(crate) struct Param {
    pub c_type: &'static str,
    pub name: Cow<'static, str>,
    pub value: Argument,
}

/// See [`params`].
pub(crate) trait Params {
    fn into_list(self) -> Vec<Param>;
}

impl Params for Vec<Param> {
    fn into_list(self) -> Vec<Param> {
        self
    }
}

/// See [`cuda_struct`].
pub(crate) trait CudaStruct: bytemuck::Pod {
    const DEFINITION: &str;
}

/// Declares a struct whose fields become the `PARAMS` of a kernel. A pointer is an address in Rust,
/// and may point to any type of the kernel's. Any other type has the same name on both sides.
macro_rules! params {
    ($vis:vis struct $name:ident {
        $($(#[$doc:meta])* $field:ident: $(*$access:tt)? $ty:ident $(<$of:ident>)?,)*
    }) => {
        $vis struct $name {
            $($(#[$doc])* $vis $field: $crate::cuda::compile::params!(@rust $(*$access)? $ty),)*
        }

        impl $crate::cuda::compile::Params for $name {
            fn into_list(self) -> Vec<$crate::cuda::compile::Param> {
                vec![$($crate::cuda::compile::Param {
                    c_type: $crate::cuda::compile::params!(@c $(*$access)? $ty $(<$of>)?),
                    name: stringify!($field).into(),
                    value: self.$field.into(),
                }),*]
            }
        }
    };
    (@rust *$access:tt $ty:ident) => { $crate::cuda::sys::Address };
    (@rust $ty:ident) => { $ty };
    (@c *const $ty:ident) => { concat!("const ", stringify!($ty), "*") };
    (@c *mut $ty:ident) => { concat!(stringify!($ty), "*") };
    (@c $ty:ident $(<$of:ident>)?) => { concat!(stringify!($ty) $(, "<", stringify!($of), ">")?) };
}

pub(crate) use params;

/// Declares a struct of plain data that [`Source::declare`](super::Source::declare) also defines in CUDA,
/// where it may be aligned for wide loads.
macro_rules! cuda_struct {
    ($(#[$about:meta])* $vis:vis struct $name:ident $(aligned($align:literal))? {
        $($(#[$doc:meta])* $field:ident: $(*$access:tt)? $ty:ident,)*
    }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $vis struct $name {
            $($(#[$doc])* $vis $field: $crate::cuda::compile::params!(@rust $(*$access)? $ty),)*
        }

        impl $crate::cuda::compile::CudaStruct for $name {
            const DEFINITION: &str = concat!(
                "struct ", $("alignas(", $align, ") ",)? stringify!($name), " {",
                $(" ", $crate::cuda::compile::params!(@c $(*$access)? $ty), " ", stringify!($field), ";",)*
                " };"
            );
        }
    };
}
pub(crate) use cuda_struct;

impl<T: CudaStruct> From<T> for Argument {
    fn from(value: T) -> Self {
        Self::Struct(bytemuck::pod_collect_to_vec(&[value]))
    }
}
