//! Runs a unit test's parser under libFuzzer, which keeps the inputs that reach new code and mutates those.
//! `.cargo/instrument` has rustc report that coverage. libFuzzer ends its process, so the test starts itself again.

use std::{
    env,
    ffi::{CString, c_char, c_int},
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    process::Command,
    sync::{Once, OnceLock},
};

// Only its library is used, and none of its macros.
use libfuzzer_sys as _;

/// Set this variable to fuzz for that long from a fresh seed. Otherwise a short run starts from a fixed seed.
const SECONDS: &str = "MOUNTWRIGHT_FUZZ_SECONDS";
/// Tells the second process where its corpus is.
const CORPUS: &str = "MOUNTWRIGHT_FUZZ_CORPUS";
const SHORT_RUN: &str = "-runs=5000";
const LONGEST_INPUT: &str = "-max_len=4096";
/// In seconds, for one input. It catches a parser that never ends.
const DEADLINE: &str = "-timeout=60";
const ACCEPTED: &str = "the parser has accepted a mutated input";
const REFUSED: &str = "the parser has refused an input";

type Target = Box<dyn Fn(&[u8]) + Send + Sync>;
static TARGET: OnceLock<Target> = OnceLock::new();

/// `parse` returns `Some` for input that it accepts, and panics if the result breaks one of its rules.
///
/// # Panics
/// With the input, if `parse` does. Also if it accepts all mutated inputs or none, or if libFuzzer gets no
/// coverage, because then nothing is tested.
pub fn fuzz<T>(valid: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> Option<T> + Send + Sync + 'static) {
    let valid = Vec::from_iter(valid.iter().map(|input| input.as_ref().to_vec()));
    match env::var_os(CORPUS) {
        Some(corpus) => run_libfuzzer(Path::new(&corpus), valid, move |input| parse(input).is_some()),
        None => start_again(&valid),
    }
}

fn start_again(valid: &[Vec<u8>]) {
    let corpus = tempfile::tempdir().expect("a directory for the corpus");
    for (number, input) in valid.iter().enumerate() {
        fs::write(corpus.path().join(number.to_string()), input).expect("a file for each input");
    }
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    #[expect(clippy::disallowed_methods, reason = "libFuzzer has deadlines of its own")]
    let mut command = Command::new(env::current_exe().expect("the test program's path"));
    command.args(["--exact", &test, "--nocapture"]).env(CORPUS, corpus.path());
    let output = command.output().expect("the test program starts again");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    assert!(log.contains(ACCEPTED) && log.contains(REFUSED), "nothing was tested:\n{log}");
    // libFuzzer adds each input that reaches new code.
    let corpus_size = fs::read_dir(corpus.path()).expect("the corpus").count();
    assert!(corpus_size > valid.len(), "libFuzzer got no coverage:\n{log}");
    println!("{test}: {}", log.lines().rfind(|line| line.contains("DONE")).unwrap_or_default());
}

fn run_libfuzzer(corpus: &Path, valid: Vec<Vec<u8>>, accepts: impl Fn(&[u8]) -> bool + Send + Sync + 'static) {
    let first_accepted = Once::new();
    let first_refused = Once::new();
    let target = move |input: &[u8]| match catch_unwind(AssertUnwindSafe(|| accepts(input))) {
        Ok(true) if valid.iter().any(|given| given == input) => {}
        Ok(true) => first_accepted.call_once(|| eprintln!("{ACCEPTED}")),
        Ok(false) => first_refused.call_once(|| eprintln!("{REFUSED}")),
        Err(_) => {
            eprintln!("on the input b\"{}\"", input.escape_ascii());
            std::process::abort();
        }
    };
    TARGET.get_or_init(|| Box::new(target));

    let corpus = corpus.display();
    let mut arguments = vec!["fuzz".into(), corpus.to_string(), format!("-artifact_prefix={corpus}/")];
    arguments.extend([LONGEST_INPUT, DEADLINE].map(String::from));
    match env::var(SECONDS) {
        Ok(seconds) => arguments.push(format!("-max_total_time={seconds}")),
        Err(_) => arguments.extend([SHORT_RUN, "-seed=1"].map(String::from)),
    }
    call_driver(arguments);
}

#[expect(unsafe_code, reason = "libFuzzer has only a C interface")]
fn call_driver(arguments: Vec<String>) {
    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *mut *mut c_char, callback: Callback) -> c_int;
    }
    extern "C" fn on_input(data: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes `length` readable bytes, which outlive this call. It never passes null.
        let input = unsafe { std::slice::from_raw_parts(data, length) };
        TARGET.get().expect("the target is set first")(input);
        0
    }

    let mut count = arguments.len() as c_int;
    let to_c = |argument: String| CString::new(argument).expect("no argument has a NUL").into_raw();
    let mut pointers = Vec::from_iter(arguments.into_iter().map(to_c).chain([std::ptr::null_mut()]));
    // SAFETY: `pointers` has `count` C strings that are never freed, and it outlives the call.
    unsafe { LLVMFuzzerRunDriver(&mut count, &mut pointers.as_mut_ptr(), on_input) };
}
