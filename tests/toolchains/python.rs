//! pip, uv and pytest.

use super::*;

/// The system's Python, moved to where pyenv keeps one, and behind pyenv's shims.
fn install_pyenv(test_env: &TestEnvironment) {
    let library =
        PathBuf::from(run_on_host("/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path(\"stdlib\"))'"));
    copy_into_home(test_env, "/usr/bin/python3", "~/.pyenv/versions/3/bin/python3");
    copy_into_home(test_env, &library, &format!("~/.pyenv/versions/3/lib/{}", library.file_name().unwrap().display()));
    match &*run_on_host("command -v pyenv || true") {
        "" => {
            report_skip("pyenv's shims, as pyenv is not installed");
            prepend_to_path(test_env, "~/.pyenv/versions/3/bin");
        }
        pyenv => {
            let libexec = Path::new(pyenv).canonicalize().unwrap().with_file_name("");
            copy_into_home(test_env, libexec, "~/.pyenv/libexec");
            test_env.run_setup("echo 3 >~/.pyenv/version; ~/.pyenv/libexec/pyenv rehash");
            prepend_to_path(test_env, "~/.pyenv/shims");
        }
    }
}

/// Puts the wheel of a package `demo` in `wheels`.
fn build_wheel(test_env: &TestEnvironment) {
    test_env.write_file("~/wheel/demo.py", "def main(): print(42)\n");
    let metadata = [
        ("METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n"),
        ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("entry_points.txt", "[console_scripts]\ndemo = demo:main\n"),
        ("RECORD", "demo.py,,\n"),
    ];
    metadata.iter().for_each(|(name, text)| test_env.write_file(&format!("~/wheel/demo-1.0.dist-info/{name}"), text));
    test_env.run_setup("mkdir wheels; /usr/bin/python3 -m zipfile -c wheels/demo-1.0-py3-none-any.whl ~/wheel/*");
}

fn install_uv(test_env: &TestEnvironment) {
    let uv = get_cached_installation("uv", r#"python3 -m pip install -qq --target "$DIR" uv"#);
    copy_into_home(test_env, uv.join("bin/uv"), "~/.local/bin/uv");
    prepend_to_path(test_env, "~/.local/bin");
    test_env.write_file("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\n");
}

#[test]
#[ignore = "slow: runs pip"]
fn pip_installs_into_a_venv_of_a_python_from_pyenv() {
    let script = "python3 -m venv .venv; . .venv/bin/activate; pip install -q --no-index -f wheels demo; demo
        python -c 'import os; print(\".pyenv\" in os.__file__)'; pip uninstall -qy demo";
    assert_tool_output(
        |test_env| [install_pyenv, build_wheel].iter().for_each(|step| step(test_env)),
        script,
        "42\nTrue\n",
    );
}

#[test]
#[ignore = "slow: fetches and runs uv"]
fn uv_locks_syncs_and_runs() {
    let script = "uv add -q --offline wheels/*.whl; uv run -q --offline demo";
    assert_tool_output(
        |test_env| [install_pyenv, install_uv, build_wheel].iter().for_each(|step| step(test_env)),
        script,
        "42\n",
    );
}

/// Writes a project that depends on `demo`, which only the host cache still has.
fn populate_uv_cache(test_env: &TestEnvironment) {
    [install_uv, build_wheel].iter().for_each(|step| step(test_env));
    let _server = serve_registry(test_env);
    test_env.run_setup("mv wheels ~/registry/demo; uv add -q --no-config --default-index $REGISTRY demo; rm -r .venv");
}

#[test]
#[ignore = "slow: fetches and runs uv"]
fn uv_syncs_offline_from_a_copy_of_the_hosts_cache() {
    assert_tool_output(populate_uv_cache, "cp -R ~/.cache/uv $UV_CACHE_DIR; uv run -q --offline demo", "42\n");
}

#[test]
#[ignore = "slow: fetches and runs uv"]
fn the_shared_caches_set_lets_uv_use_the_hosts_cache() {
    let setup = |test_env: &TestEnvironment| {
        populate_uv_cache(test_env);
        test_env.write_file("~/.config/sandrun/policy.toml", "include = ['shared-caches']\n");
    };
    assert_tool_output(setup, "uv run -q --offline demo", "42\n");
}

#[test]
#[ignore = "slow: runs pytest"]
fn pytest_runs_with_its_scratch_directories_and_capture() {
    let source = "import multiprocessing, subprocess
def test_files(tmp_path): (tmp_path / 'a').write_text('x'); assert (tmp_path / 'a').read_text() == 'x'
def test_capture(capfd): subprocess.run(['echo', 'x']); assert capfd.readouterr().out == 'x\\n'
def test_pool():
    with multiprocessing.Pool(2) as pool: assert pool.map(abs, [-1]) == [1]
";
    assert_tool_output(
        |test_env| test_env.write_file("test_app.py", source),
        "/usr/bin/python3 -m pytest -q | grep -o '^3 passed'",
        "3 passed\n",
    );
}
