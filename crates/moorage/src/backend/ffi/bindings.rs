//! Declaring a C library's constants, structs and functions, once for both calling and checking.

use super::Loaded;
use crate::error::{Error, Result};

/// Declares what a backend uses of a C library. Items have their C names unless `=> "name"` gives
/// another. The tests of [`headers`](super::headers) show every form.
///
/// - `constants`: integers.
/// - `structs`: `Name == "c_type"` mirrors the whole type, and `Name <= "c_type"` its start, which
///   suits an opaque type or one that grows behind a field mask. A field whose name starts with
///   `_` is padding. `Default` gives zeros, so fields are numbers, raw pointers, optional function
///   pointers, or arrays and structs of those.
/// - `required` and `optional`: the fields of the table, which `unsafe fn load(backend, library)`
///   fills. An optional function is an `Option`.
///
/// In tests, `Table::declarations()` gives all of it, to check against the real headers.
macro_rules! bindings {
    (
        $(#[$table_meta:meta])*
        table $table:ident;
        constants {$(
            $(#[$constant_meta:meta])*
            const $constant:ident: $constant_type:ty = $value:expr $(=> $c_constant:literal)?;
        )*}
        structs {$(
            $(#[$struct_meta:meta])*
            struct $struct:ident $relation:tt $c_struct:literal {$(
                $(#[$field_meta:meta])*
                $field:ident: $field_type:ty $(=> $c_field:literal)?
            ),* $(,)?}
        )*}
        required {$(
            $(#[$required_meta:meta])*
            fn $required:ident($($r_name:ident: $r_type:ty),* $(,)?) $(-> $r_return:ty)?;
        )*}
        optional {$(
            $(#[$optional_meta:meta])*
            fn $optional:ident($($o_name:ident: $o_type:ty),* $(,)?) $(-> $o_return:ty)?;
        )*}
    ) => {
        $(
            $(#[$constant_meta])*
            #[allow(non_upper_case_globals)]
            pub(crate) const $constant: $constant_type = $value;
        )*

        $(
            $(#[$struct_meta])*
            #[allow(non_snake_case)]
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub(crate) struct $struct {
                $($(#[$field_meta])* pub(crate) $field: $field_type,)*
            }

            impl Default for $struct {
                fn default() -> Self {
                    // SAFETY: the fields are C types, for all of which zeros are a value.
                    unsafe { ::std::mem::zeroed() }
                }
            }

            #[cfg(test)]
            impl $crate::backend::ffi::headers::CType for $struct {
                fn spelling() -> String {
                    $c_struct.to_owned()
                }
            }
        )*

        $(#[$table_meta])*
        #[allow(non_snake_case)]
        #[derive(Debug)]
        pub(crate) struct $table {
            $(
                $(#[$required_meta])*
                pub(crate) $required: unsafe extern "C" fn($($r_name: $r_type),*) $(-> $r_return)?,
            )*
            $(
                $(#[$optional_meta])*
                pub(crate) $optional:
                    Option<unsafe extern "C" fn($($o_name: $o_type),*) $(-> $o_return)?>,
            )*
        }

        impl $table {
            /// Looks up every function. Without a required one, `backend` is unavailable.
            ///
            /// # Safety
            ///
            /// The library's functions have the declared signatures.
            pub(crate) unsafe fn load(
                backend: &str,
                library: $crate::backend::ffi::Loaded,
            ) -> $crate::error::Result<Self> {
                use $crate::backend::ffi::bindings::function;
                // SAFETY: each field has its declared signature, for which the caller vouches.
                unsafe {
                    Ok(Self {
                        $($required: function(backend, &library, stringify!($required))?,)*
                        $($optional: function(backend, &library, stringify!($optional)).ok(),)*
                    })
                }
            }

            #[cfg(test)]
            pub(crate) fn declarations() -> $crate::backend::ffi::headers::Declarations {
                use $crate::backend::ffi::headers::{Declarations, Parameter};
                let mut all = Declarations::default();
                $(all.constant([$($c_constant,)? stringify!($constant)][0], $constant as i128);)*
                $(
                    all.size($c_struct, size_of::<$struct>(), stringify!($relation));
                    $(all.field(
                        $c_struct,
                        [$($c_field,)? stringify!($field)][0],
                        ::std::mem::offset_of!($struct, $field),
                        size_of::<$field_type>(),
                    );)*
                )*
                $(all.function(
                    stringify!($required),
                    &[$(Parameter::of::<$r_type>()),*],
                    &[$(Parameter::of::<$r_return>())?],
                );)*
                $(all.function(
                    stringify!($optional),
                    &[$(Parameter::of::<$o_type>()),*],
                    &[$(Parameter::of::<$o_return>())?],
                );)*
                all
            }
        }
    };
}
pub(crate) use bindings;

/// Looks up one function.
///
/// # Safety
///
/// `F` is a pointer to a function with the symbol's signature.
pub(crate) unsafe fn function<F: Copy>(backend: &str, library: &Loaded, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library outlives the copied pointer.
    unsafe { library.0.get::<F>(name) }.map(|symbol| *symbol).map_err(|error| Error::Unavailable {
        name: backend.to_owned(),
        reason: format!("its library lacks {name} ({})", super::dlerror(&error)),
    })
}
