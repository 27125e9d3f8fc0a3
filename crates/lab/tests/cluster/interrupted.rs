//! Repairs at the worst moments. strace stops or kills a process at one system call.

use anyhow::{Context, ensure};
use lab::{Child, wait_for};
use serde_json::json;

use crate::common::{Scene, eventually, until};

/// Sends the signal to whichever thread or child of the process next makes this call.
fn ambush(scene: &Scene, process: &str, call: &str, signal: &str) -> Child {
    let strace = scene.host().command("strace").args(["-f", "-p", process, "-e", &format!("trace={call}")]);
    let tracer = strace.arg(format!("--inject={call}:signal={signal}")).spawn().unwrap();
    until("strace", || Ok(tracer.stderr()?.contains("attached")));
    tracer
}

#[test]
fn a_swap_is_finished_after_the_agent_is_killed_in_the_middle_of_it() {
    let scene = Scene::alone("mid-swap");
    scene.prepare_backend(json!({}));
    scene.start(&scene.five_mounts("app"));
    let counts = scene.mount_counts("app");
    let kill_at_first_unmount = |trigger: &dyn Fn()| {
        let agent = wait_for("the agent", || Ok(scene.process(&scene.host(), "agent"))).unwrap();
        let tracer = ambush(&scene, &agent, "umount2", "KILL");
        trigger();
        until("the agent's end", || Ok(tracer.stderr()?.contains("killed by SIGKILL")));
        agent
    };
    let annotate = |mode: &str| drop(scene.run(&format!("annotate --overwrite pod app mountwright.dev/repair={mode}")));
    let replace_agent = || {
        scene.run(
            "-n mountwright delete pods -l app.kubernetes.io/component=agent --field-selector=spec.nodeName=node2",
        );
        scene.await_mountwright();
    };

    // With the container exempt, the first unmount is of kubelet's mount, and then of the container's.
    annotate("Off");
    until("the order", || Ok(scene.try_run("get storagenode node2 -o yaml")?.contains("Off")));
    kill_at_first_unmount(&|| scene.signal_client("KILL"));
    replace_agent();
    scene.await_mount_counts("app", &(counts.0 + 1, counts.1));
    kill_at_first_unmount(&|| annotate("Remount"));
    replace_agent();
    scene.await_five_mounts("app");
    scene.await_mount_counts("app", &counts);
    scene.clear_remote();
}

#[test]
fn a_container_that_was_being_created_at_the_kill_heals_when_it_runs() {
    let scene = Scene::shared("creating");
    scene.prepare_backend(json!({}));
    let mut pod = scene.five_mounts("app");
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "trap exit TERM; sleep inf & wait # newborn"]);
    scene.start(&pod);
    let counts = scene.mount_counts("app");

    let shim = scene.on_host("ps -o ppid= -p $(pgrep -o -f '^sh -c trap.*newborn')");
    let tracer = ambush(&scene, &shim, "pivot_root", "STOP");
    scene.on_host("kill $(pgrep -o -f '^sh -c trap.*newborn')");
    let stopped = || {
        let log = tracer.stderr()?;
        let line = log.lines().find(|line| line.contains("stopped by SIGSTOP")).with_context(|| log.clone())?;
        Ok(line.split([' ', ']']).find(|word| word.parse::<u32>().is_ok()).map(String::from))
    };
    let runtime = wait_for("the runtime to stop", stopped).unwrap();
    drop(tracer);

    let device = || {
        scene.on_host(&format!(
            "awk '/volume-subpaths.* {} / {{ print $3 }}' /proc/1/mountinfo",
            scene.backend().replace('/', ".")
        ))
    };
    let old = device();
    scene.signal_client("KILL");
    eventually("kubelet's mounts to be repaired", || {
        ensure!(device().lines().all(|new| old.lines().all(|old| old != new)), "{old}");
        Ok(())
    });
    scene.on_host(&format!("kill -CONT {runtime}"));
    scene.await_repairs("app", 1);
    scene.await_five_mounts("app");
    scene.await_mount_counts("app", &counts);
    // Kubelet writes the status some time after the container has started.
    let restarts = || {
        let count = scene.try_run("get pod app -o jsonpath={.status.containerStatuses[0].restartCount}")?;
        Ok((count != "0").then_some(count))
    };
    assert_eq!(wait_for("the restart to show", restarts).unwrap(), "1");
    scene.clear_remote();
}
