//! Checking [`bindings!`](super::bindings::bindings) against real headers with the C compiler.

use std::ffi::c_void;
use std::io::Write;
use std::process::{Command, Stdio};

/// A type that crosses the C boundary.
pub(crate) trait CType {
    /// A C type that is passed in the same way.
    fn spelling() -> String;

    /// The C type of a pointer to it. `void *` agrees with any pointer, and stands in where C has
    /// several incompatible names for one Rust type.
    fn pointer_spelling() -> String {
        format!("{} *", Self::spelling())
    }
}

macro_rules! spell {
    ($([$($generic:ident),*] $rust:ty => $c:literal, $pointer:literal;)*) => {$(
        impl<$($generic),*> CType for $rust {
            fn spelling() -> String {
                $c.to_owned()
            }

            fn pointer_spelling() -> String {
                $pointer.to_owned()
            }
        }
    )*};
}

spell! {
    [] c_void => "void", "void *";
    [] bool => "_Bool", "_Bool *";
    [] i8 => "int8_t", "int8_t *";
    [] u8 => "uint8_t", "uint8_t *";
    [] i16 => "int16_t", "int16_t *";
    [] u16 => "uint16_t", "uint16_t *";
    [] i32 => "int32_t", "int32_t *";
    [] u32 => "uint32_t", "uint32_t *";
    [] i64 => "int64_t", "void *";
    [] u64 => "uint64_t", "void *";
    [] isize => "intptr_t", "intptr_t *";
    [] usize => "size_t", "size_t *";
    [] f32 => "float", "float *";
    [] f64 => "double", "double *";
    [R, A] Option<unsafe extern "C" fn(A) -> R> => "void *", "void *";
    [R, A, B] Option<unsafe extern "C" fn(A, B) -> R> => "void *", "void *";
    [R, A, B, C] Option<unsafe extern "C" fn(A, B, C) -> R> => "void *", "void *";
    [R, A, B, C, D] Option<unsafe extern "C" fn(A, B, C, D) -> R> => "void *", "void *";
}

impl<T: CType> CType for *mut T {
    fn spelling() -> String {
        T::pointer_spelling()
    }

    fn pointer_spelling() -> String {
        "void *".to_owned()
    }
}

impl<T: CType> CType for *const T {
    fn spelling() -> String {
        format!("const {}", T::pointer_spelling())
    }

    fn pointer_spelling() -> String {
        "void *".to_owned()
    }
}

/// The C type of a parameter or a result.
pub(crate) struct Parameter(String);

impl Parameter {
    pub(crate) fn of<T: CType>() -> Self {
        Self(T::spelling())
    }
}

/// Pairs of a C name and a line of C that compiles only if our declaration of it is right.
#[derive(Default)]
pub(crate) struct Declarations(Vec<(String, String)>);

impl Declarations {
    pub(crate) fn constant(&mut self, name: &str, value: i128) {
        let bits = value as u64;
        self.assert(name, format!("(uint64_t)({name}) == {bits}ull"));
    }

    pub(crate) fn size(&mut self, name: &str, size: usize, relation: &str) {
        // An opaque type has no size in C.
        if (size, relation) != (0, "<=") {
            self.assert(name, format!("{size} {relation} sizeof({name})"));
        }
    }

    pub(crate) fn field(&mut self, owner: &str, name: &str, offset: usize, size: usize) {
        if !name.starts_with('_') {
            self.assert(owner, format!("offsetof({owner}, {name}) == {offset}"));
            self.assert(owner, format!("sizeof((({owner} *)0)->{name}) == {size}"));
        }
    }

    /// The cast checks the number and width of the parameters and the result. The call checks
    /// what the pointers point to.
    pub(crate) fn function(&mut self, name: &str, parameters: &[Parameter], result: &[Parameter]) {
        let list = |each: fn(&str) -> String| {
            parameters.iter().map(|parameter| each(&parameter.0)).collect::<Vec<_>>().join(", ")
        };
        let types = if parameters.is_empty() { "void".to_owned() } else { list(str::to_owned) };
        let arguments = list(|c_type| format!("*({c_type} *)any"));
        let result = result.first().map_or("void", |result| &result.0);
        let body = format!("(void)({result} (*)({types}))&{name}; (void){name}({arguments});");
        self.0.push((name.to_owned(), format!("void check_{name}(void *any) {{ {body} }}")));
    }

    fn assert(&mut self, name: &str, claim: String) {
        self.0.push((name.to_owned(), format!("_Static_assert({claim}, \"{claim}\");")));
    }

    /// Leaves out the constants, structs and functions that one version's headers lack.
    pub(crate) fn without(mut self, c_names: &[&str]) -> Self {
        self.0.retain(|(name, _)| !c_names.contains(&name.as_str()));
        self
    }

    /// Compiles the declarations after `headers`, with `$CC` or `cc` and extra `flags` such as
    /// `-I` and `-D`. Panics with the compiler's complaints.
    #[track_caller]
    pub(crate) fn check(&self, headers: &[&str], flags: &[&str]) {
        let complaints = self.complaints(headers, flags);
        assert!(complaints.is_none(), "{}", complaints.unwrap_or_default());
    }

    fn complaints(&self, headers: &[&str], flags: &[&str]) -> Option<String> {
        let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
            .args(["-fsyntax-only", "-Wno-deprecated-declarations", "-Wno-pointer-sign"])
            .args(["-Werror=cast-function-type", "-Werror=incompatible-pointer-types"])
            .args(["-Werror=int-conversion", "-Werror=implicit-function-declaration"])
            .args(flags)
            .args(["-x", "c", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("the C compiler starts");
        let includes = ["stddef.h", "stdint.h"].iter().chain(headers);
        let source: String = (includes.map(|header| format!("#include <{header}>\n")))
            .chain(self.0.iter().map(|(_, line)| format!("{line}\n")))
            .collect();
        let written = compiler.stdin.take().unwrap().write_all(source.as_bytes());
        let output = compiler.wait_with_output().unwrap();
        let passed = written.is_ok() && output.status.success();
        (!passed).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::{c_char, c_int};

    use super::super::bindings::bindings;
    use super::super::open;
    use super::*;

    const HEADERS: &[&str] = &["errno.h", "stdio.h", "stdlib.h", "time.h"];

    bindings! {
        /// A little of the C library.
        table Libc;
        constants {
            const EOF: c_int = -1;
            const NO_MEMORY: c_int = 12 => "ENOMEM";
        }
        structs {
            struct Time == "struct timespec" { tv_sec: i64, nanoseconds: i64 => "tv_nsec" }
            struct Date <= "struct tm" { _seconds: c_int, tm_min: c_int }
        }
        required {
            fn atoi(text: *const c_char) -> c_int;
        }
        optional {
            fn clock_gettime(clock: c_int, time: *mut Time) -> c_int;
            fn moorage_absent(date: *const Date);
        }
    }

    #[test]
    fn a_table_calls_what_exists_and_names_what_is_missing() {
        // SAFETY: the C library and the dynamic linker are loaded already, the declarations are
        // checked below, and the argument is a C string.
        unsafe {
            let libc = Libc::load("c", open("c", &["libc.so.6"]).unwrap()).unwrap();
            assert_eq!((libc.atoi)(c"42".as_ptr()), 42);
            assert!(libc.clock_gettime.is_some() && libc.moorage_absent.is_none());

            let linkers = ["ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1", "ld64.so.2"];
            let error = Libc::load("c", open("c", &linkers).unwrap()).unwrap_err();
            assert!(error.to_string().starts_with("c is not available: its library lacks atoi"));
        }
    }

    #[test]
    #[ignore = "needs a C compiler"]
    fn right_declarations_pass() {
        Libc::declarations().without(&["moorage_absent"]).check(HEADERS, &[]);
    }

    #[test]
    #[ignore = "needs a C compiler"]
    fn each_kind_of_mistake_is_caught() {
        fn of<T: CType>() -> Parameter {
            Parameter::of::<T>()
        }
        let mistakes: [fn(&mut Declarations); 11] = [
            |all| all.constant("ENOMEM", 13),
            |all| all.size("struct timespec", 8, "=="),
            |all| all.size("struct timespec", 24, "<="),
            |all| all.field("struct timespec", "tv_nsec", 0, 8),
            |all| all.field("struct timespec", "tv_nsec", 8, 4),
            |all| all.function("moorage_absent", &[], &[]),
            |all| all.function("abs", &[], &[of::<i32>()]),
            |all| all.function("abs", &[of::<i64>()], &[of::<i32>()]),
            |all| all.function("abs", &[of::<i32>()], &[of::<i8>()]),
            |all| all.function("time", &[of::<*mut i32>()], &[of::<i64>()]),
            |all| all.function("mktime", &[of::<*mut Time>()], &[of::<i64>()]),
        ];
        for mistake in mistakes {
            let mut all = Declarations::default();
            mistake(&mut all);
            assert!(all.complaints(HEADERS, &[]).is_some(), "passed: {:?}", all.0);
        }
    }
}
