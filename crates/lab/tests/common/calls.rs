//! Single system calls in the pod `app`, on descriptors that it holds. `lab::open_files::calls` lists the requests.
//! The test program's `start` must have called `import_open_files`.

use lab::open_files::{IMAGE, calls::Answer};
use rustix::io::Errno;
use serde_json::{Value, json};

use super::Scene;

impl Scene {
    /// Starts the pod `app` with the process that makes the calls.
    pub fn start_caller(&self, mut pod: Value) {
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = json!(IMAGE);
        container["command"] = json!(["sh", "-c", "trap exit TERM; /open_files serve & wait"]);
        self.start(&pod);
    }

    #[track_caller]
    pub fn try_call(&self, request: &str) -> Result<String, Errno> {
        let reply = self.sh("app", &format!("/open_files ask {request}"));
        let Ok(answer) = serde_json::from_str::<Answer>(&reply) else {
            panic!("{request:?} got the reply {reply:?}");
        };
        answer.map_err(Errno::from_raw_os_error)
    }

    #[track_caller]
    pub fn call(&self, request: &str) -> String {
        match self.try_call(request) {
            Ok(text) => text,
            Err(error) => panic!("{request:?} failed: {error}\n{:#?}", self.events()),
        }
    }

    #[track_caller]
    pub fn calls(&self, requests: &[&str]) {
        for request in requests {
            self.call(request);
        }
    }
}
