//! For libraries that cudarc's loader does not find under their versioned names.

/// Defines `Api`, with a field for each of a library's functions.
macro_rules! functions {
    ($($field:ident = $name:literal ($($parameter:ty),*) -> $result:ty;)*) => {
        struct Api {
            $($field: unsafe extern "C" fn($($parameter),*) -> $result,)*
            _library: libloading::Library,
        }

        impl Api {
            fn find(library: libloading::Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: each signature is that of the library's header, and the library stays loaded.
                    $($field: *unsafe { library.get($name) }?,)*
                    _library: library,
                })
            }
        }
    };
}

pub(crate) use functions;
