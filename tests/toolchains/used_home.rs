//! Tools on a home that is in use: it has their configuration with a token, and what they installed outside.

use super::*;

/// How a tool gets into the test's home.
enum Installation {
    /// It is a system package.
    System,
    /// `npm install --global` of these packages, with the prefix `~/.npm-global`.
    Npm(&'static str),
    /// These packages in the project's `node_modules`.
    NodeModules(&'static str),
    /// `pip install --user` of these packages.
    Pip(&'static str),
    /// This package from conda-forge in `~/apps`, with a symlink in `~/.local/bin` to the program of this name.
    Conda(&'static str, &'static str),
}
use Installation::*;

struct ToolCase {
    installation: Installation,
    /// `CANARY` stands for a token.
    files: &'static [(&'static str, &'static str)],
    /// Runs unconfined first, while `$REGISTRY` serves `~/registry`.
    outside: &'static str,
    inside: &'static str,
    expected: &'static str,
}

fn install_tool(test_env: &TestEnvironment, installation: &Installation) {
    let get_directory = |kind: &str, packages: &str, script: &str| {
        let name = format!("{kind}-{}", packages.replace(|character: char| !character.is_alphanumeric(), "-"));
        get_cached_installation(&name, &format!("{script} {packages}"))
    };
    match *installation {
        System => {}
        Npm(packages) => {
            let script = r#"npm install --silent --global --dangerously-allow-all-scripts --prefix "$DIR""#;
            copy_into_home(test_env, get_directory("npm", packages, script), "~/.npm-global");
            prepend_to_path(test_env, "~/.npm-global/bin");
        }
        NodeModules(packages) => {
            let directory = get_directory("modules", packages, r#"npm install --silent --prefix "$DIR""#);
            // Builds write in `node_modules`, so the test user must own it.
            let archive = test_env.resolve_path("~/modules.tar");
            run_on_host(&format!("tar -cf '{}' -C '{}' node_modules", archive.display(), directory.display()));
            test_env.run_setup("tar -xf ~/modules.tar; rm -f ~/modules.tar; echo node_modules >>.gitignore");
        }
        Pip(packages) => {
            let script =
                r#"PYTHONUSERBASE="$DIR" PIP_BREAK_SYSTEM_PACKAGES=1 /usr/bin/python3 -m pip install -qq --user -I"#;
            let directory = get_directory("pip", packages, script);
            for name in ["bin", "lib", "etc", "share/jupyter"].iter().filter(|name| directory.join(name).exists()) {
                copy_into_home(test_env, directory.join(name), &format!("~/.local/{name}"));
            }
            prepend_to_path(test_env, "~/.local/bin");
        }
        Conda(package, program) => {
            let script = r#"micromamba create -qy --no-deps -c conda-forge -p "$DIR/prefix""#;
            copy_into_home(test_env, get_directory("conda", package, script).join("prefix"), "~/apps/tool");
            test_env.run_setup(&format!("mkdir -p ~/.local/bin; ln -s ~/apps/tool/bin/{program} ~/.local/bin"));
            prepend_to_path(test_env, "~/.local/bin");
        }
    }
}

/// Puts version 1 of a package `demo`, which prints 42, in `~/registry` for each language.
const CREATE_PACKAGES: &str = r#"mkdir -p ~/source/package ~/source/wheel/demo-1.0.dist-info; cd ~/source
    echo '{"name": "demo", "version": "1.0.0", "bin": "cli.js"}' >package/package.json
    printf '#!/usr/bin/env node\nconsole.log(42)\n' >package/cli.js; tar -czf ~/registry/demo.tgz package
    cd wheel; echo 'def main(): print(42)' >demo.py; cd demo-1.0.dist-info; echo demo.py,, >RECORD
    printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' >METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
    printf '[console_scripts]\ndemo = demo:main\n' >entry_points.txt
    cd ..; /usr/bin/python3 -m zipfile -c ~/registry/demo-1.0-py3-none-any.whl *"#;

fn assert_tool_case(case: &ToolCase) {
    let setup = |test_env: &TestEnvironment| {
        // The JVM takes its home directory from the password database.
        test_env.set_variable("JAVA_TOOL_OPTIONS", format!("-Duser.home={}", test_env.home.display()));
        install_tool(test_env, &case.installation);
        for (name, text) in case.files {
            test_env.write_file(name, text.replace("CANARY", SECRET));
        }
        let _server = serve_registry(test_env);
        test_env.run_setup(CREATE_PACKAGES);
        test_env.run_setup(case.outside);
    };
    let secret_files =
        Vec::from_iter(case.files.iter().filter(|(_, text)| text.contains("CANARY")).map(|(name, _)| *name));
    assert_tool_runs(&list_configurations(), setup, case.inside, case.expected, &secret_files);
}

macro_rules! tool_cases {
    ($($name:ident: $case:expr,)*) => {$(
        #[test]
        #[ignore = "slow: installs and runs a real tool"]
        fn $name() {
            assert_tool_case(&$case);
        }
    )*};
}

const NODE_PROJECT: (&str, &str) =
    ("package.json", r#"{"name": "app", "version": "1.0.0", "license": "MIT", "scripts": {"test": "demo"}}"#);
const JAVA_SOURCE: (&str, &str) = (
    "src/main/java/App.java",
    "public class App { public static void main(String[] arguments) { System.out.println(42); } }",
);

tool_cases! {
    gh_behaves_as_logged_out: ToolCase {
        installation: System,
        files: &[
            ("~/.config/gh/config.yml", "version: '1'\neditor: nano\n"),
            ("~/.config/gh/hosts.yml", "example.invalid:\n  user: me\n  oauth_token: CANARY\n"),
        ],
        outside: "",
        inside: "gh --version >&2; gh config get editor",
        expected: "nano\n",
    },
    ccache_reuses_its_private_cache: ToolCase {
        installation: System,
        files: &[("~/.ccache/ccache.conf", "max_files = 42\n# password = CANARY\n"), ("a.c", "int a;\n")],
        outside: "ccache gcc -c a.c",
        inside: "ccache gcc -c a.c; ccache gcc -c a.c; ccache -k max_files; ccache --print-stats | grep ^direct_cache_hit",
        expected: "42\ndirect_cache_hit\t1\n",
    },
    yarn_1_installs_and_runs: ToolCase {
        installation: Npm("yarn@1"),
        files: &[NODE_PROJECT, ("~/.yarnrc", "save-prefix \"~\"\n\"//registry.invalid/:_authToken\" \"CANARY\"\n")],
        outside: "cp ~/registry/demo.tgz .; yarn add --offline ./demo.tgz; rm -r node_modules",
        inside: "yarn --offline --frozen-lockfile >&2; yarn -s test; yarn -s config get save-prefix",
        expected: "42\n~\n",
    },
    yarn_4_installs_offline_from_the_users_cache: ToolCase {
        installation: Npm("@yarnpkg/cli-dist"),
        files: &[
            NODE_PROJECT,
            ("yarn.lock", ""),
            ("~/.yarnrc.yml", "enableTelemetry: false\nunsafeHttpWhitelist: [127.0.0.1]\nnpmAuthToken: CANARY\n"),
        ],
        outside: "yarn add demo@$REGISTRY/demo.tgz",
        inside: "yarn test; yarn install --immutable >&2; yarn test",
        expected: "42\n42\n",
    },
    bun_installs_tests_and_runs: ToolCase {
        installation: Npm("bun"),
        files: &[
            NODE_PROJECT,
            ("a.test.ts", "import {test} from 'bun:test'; test('a', () => {})"),
            ("~/.bunfig.toml", "[install.scopes]\nacme = { token = 'CANARY', url = 'https://registry.invalid/' }\n"),
        ],
        outside: "cp ~/registry/demo.tgz .; bun add ./demo.tgz; rm -r node_modules",
        inside: "bun install --frozen-lockfile >&2; bun test >&2; bun run --silent test",
        expected: "42\n",
    },
    deno_runs_a_module_from_the_users_cache: ToolCase {
        installation: Npm("deno"),
        files: &[("~/registry/answer.js", "export const answer = 42;"), ("a_test.ts", "Deno.test('a', () => {});")],
        outside: r#"echo "import {answer} from '$REGISTRY/answer.js'; console.log('' + answer);" >main.ts; deno cache -I main.ts"#,
        inside: "deno test >&2; deno run -I --cached-only main.ts",
        expected: "42\n",
    },
    vite_builds_with_a_dotenv_file: ToolCase {
        installation: NodeModules("vite"),
        files: &[
            NODE_PROJECT,
            (".env", "VITE_ANSWER=answer-42\n"),
            ("index.html", "<script type=module>console.log(import.meta.env.VITE_ANSWER)</script>"),
        ],
        outside: "",
        inside: "npx vite build >&2; grep -oh answer-42 dist/assets/*.js",
        expected: "answer-42\n",
    },
    next_builds_a_page: ToolCase {
        installation: NodeModules("next react react-dom"),
        files: &[
            NODE_PROJECT,
            (".env", "NEXT_PUBLIC_ANSWER=answer-42\n"),
            ("pages/index.js", "export default () => <p>{process.env.NEXT_PUBLIC_ANSWER}</p>"),
            ("~/.config/nextjs-nodejs/config.json", r#"{"telemetry": {"enabled": false, "salt": "CANARY"}}"#),
        ],
        outside: "",
        inside: "npx next build >&2; grep -o answer-42 .next/server/pages/index.html",
        expected: "answer-42\n",
    },
    husky_is_installed_again_and_runs_its_hook: ToolCase {
        installation: NodeModules("husky"),
        files: &[
            ("package.json", r#"{"name": "app", "scripts": {"prepare": "husky"}}"#),
            (".husky/pre-commit", "echo $ANSWER >hook-output\n"),
            ("~/.config/husky/init.sh", "export ANSWER=42 NPM_TOKEN=CANARY\n"),
        ],
        outside: "tar -czf husky.tgz -C node_modules husky; npm install -D --offline ./husky.tgz; npm install --offline",
        inside: "npm install --offline --no-audit >&2; git commit -q --allow-empty -m second; cat hook-output",
        expected: "42\n",
    },
    bundler_uses_the_users_gem_and_installs_another: ToolCase {
        installation: System,
        files: &[
            ("~/source/gem/lib/demo.rb", "ANSWER = 42\n"),
            ("~/source/gem/demo.gemspec", "Gem::Specification.new('demo', '1.0') { _1.summary = 'a'; _1.author = 'a'; _1.files = Dir['lib/*'] }"),
            ("Gemfile", "gem 'demo'\ngem 'other'\n"),
            ("~/.gemrc", "gem: --no-document\n:sources:\n- https://me:CANARY@gems.invalid\n"),
            ("~/.bundle/config", "---\nBUNDLE_JOBS: \"1\"\nBUNDLE_GEMS__INVALID: \"me:CANARY\"\n"),
            ("~/.gem/credentials", ":rubygems_api_key: CANARY\n"),
        ],
        outside: "chmod 600 ~/.gem/credentials; mkdir -p vendor/cache; cd ~/source/gem
            gem build demo.gemspec; gem install --local --user-install demo-1.0.gem
            rm lib/*; sed s/demo/other/ demo.gemspec >other.gemspec; gem build other.gemspec -o $OLDPWD/vendor/cache/other-1.0.gem",
        inside: "bundle install --local --no-cache >&2; bundle exec ruby -rdemo -e 'p ANSWER'",
        expected: "42\n",
    },
    poetry_uses_the_users_environment_and_creates_its_own: ToolCase {
        installation: Pip("poetry"),
        files: &[
            ("pyproject.toml", "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.9'\n"),
            ("~/.config/pypoetry/config.toml", "[keyring]\nenabled = false\n"),
            ("~/.config/pypoetry/auth.toml", "[pypi-token]\npypi = 'CANARY'\n"),
        ],
        outside: "cp ~/registry/*.whl .; poetry add ./*.whl",
        inside: "poetry install >&2; poetry run demo
            rm $POETRY_CACHE_DIR/virtualenvs/*-py*; poetry install >&2; poetry run demo",
        expected: "42\n42\n",
    },
    pre_commit_runs_a_hook_that_was_cloned_outside: ToolCase {
        installation: Pip("pre-commit"),
        files: &[
            ("~/hooks/.pre-commit-hooks.yaml", "- {id: a, name: a, language: script, entry: hook, always_run: true}\n"),
            ("~/hooks/hook", "#!/bin/sh\necho 42 >hook-output\n"),
        ],
        outside: r#"(cd ~/hooks; chmod +x hook; git init -q; git add .; git commit -qm first; git tag v1)
            echo "repos: [{repo: $HOME/hooks, rev: v1, hooks: [{id: a}]}]" >.pre-commit-config.yaml
            git add .pre-commit-config.yaml; pre-commit install --install-hooks; rm -rf ~/hooks"#,
        inside: "git commit -qm second >&2; cat hook-output; pre-commit run --all-files >&2",
        expected: "42\n",
    },
    micromamba_runs_the_users_environment_and_creates_its_own: ToolCase {
        installation: Conda("micromamba", "micromamba"),
        files: &[
            ("~/.condarc", "channels:\n  - https://me:CANARY@conda.invalid/main\n"),
            ("~/source/conda/bin/demo", "#!/bin/sh\necho 42\n"),
            ("~/source/conda/info/files", "bin/demo\n"),
            ("~/source/conda/info/index.json", r#"{"name": "demo", "version": "1", "build": "0", "build_number": 0, "depends": []}"#),
        ],
        outside: "chmod +x ~/source/conda/bin/demo; tar -cjf demo-1-0.tar.bz2 -C ~/source/conda bin info
            micromamba create -qy --offline -n outside $PWD/demo-1-0.tar.bz2",
        inside: "micromamba run -n outside demo
            micromamba create -qy --offline -n inside $PWD/demo-1-0.tar.bz2 >&2; micromamba run -n inside demo",
        expected: "42\n42\n",
    },
    jupyterlab_serves_and_a_kernel_executes: ToolCase {
        installation: Pip("jupyterlab"),
        files: &[
            ("~/.jupyter/jupyter_server_config.py", "c.IdentityProvider.token = 'CANARY'\nc.ServerApp.base_url = '/base/'\n"),
            ("~/.ipython/profile_default/startup/a.py", "answer = 42\napi_key = 'CANARY'\n"),
            ("cell.py", "print(answer)\n"),
            ("fetch.py", "import socket, time, urllib.request\nfrom jupyter_server.serverapp import list_running_servers
while not (servers := list(list_running_servers())): time.sleep(0.1)
url, token = servers[0]['url'], servers[0]['token']
# The server lists itself before it listens.
while socket.socket().connect_ex(('127.0.0.1', servers[0]['port'])): time.sleep(0.1)
print(url.endswith('/base/'), len(token), b'jupyter-config-data' in urllib.request.urlopen(f'{url}lab?token={token}').read())\n"),
        ],
        outside: "",
        inside: "jupyter lab --no-browser --allow-root --port 0 >&2 & timeout 100 /usr/bin/python3 fetch.py; kill $!; wait
            jupyter run cell.py",
        expected: "True 48 True\n42\n",
    },
    maven_builds_from_the_users_repository_and_installs_privately: ToolCase {
        installation: Conda("maven", "mvn"),
        files: &[
            JAVA_SOURCE,
            ("pom.xml", "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>app</artifactId>
                <version>1</version><properties><maven.compiler.source>17</maven.compiler.source>
                <maven.compiler.target>17</maven.compiler.target></properties></project>"),
            ("~/.m2/settings.xml", "<settings><offline>true</offline><servers><server><id>a</id><username>me</username>
                <password>CANARY</password></server></servers></settings>"),
        ],
        // Debian's repository has one version of each plugin.
        outside: r#"cp -RL /usr/share/maven-repo ~/.m2/repository 2>/dev/null || test -d ~/.m2/repository
            for goal in compiler:compile jar:jar install:install; do plugin=maven-${goal%:*}-plugin
              echo org.apache.maven.plugins:$plugin:$(ls ~/.m2/repository/org/apache/maven/plugins/$plugin | sort -V | tail -1):${goal#*:}
            done >goals"#,
        inside: "mvn -q $(cat goals) >&2; java -cp $XDG_CACHE_HOME/maven/repository/a/app/1/app-1.jar App",
        expected: "42\n",
    },
    gradle_builds_offline_from_the_users_cache: ToolCase {
        installation: Conda("gradle", "gradle"),
        files: &[
            JAVA_SOURCE,
            ("settings.gradle", ""),
            ("build.gradle", "plugins { id 'application' }\napplication.mainClass = 'App'
                dependencies { implementation 'a:demo:1' }"),
            ("~/registry/a/demo/1/demo-1.pom", "<project><groupId>a</groupId><artifactId>demo</artifactId><version>1</version></project>"),
            ("~/.gradle/gradle.properties", "org.gradle.logging.level=quiet\nacmeLogin=CANARY\n"),
            ("~/.gradle/init.d/repository.gradle", "allprojects { repositories { maven {
                url = System.getenv('REGISTRY'); allowInsecureProtocol = true\n credentials { username = 'me'; password = 'CANARY' } } } }"),
        ],
        outside: "cp ~/registry/*.whl ~/registry/a/demo/1/demo-1.jar; gradle --no-daemon run; rm -r build",
        inside: "gradle --offline run; gradle --stop >&2",
        expected: "42\n",
    },
    static_musl_binary_resolves_an_allowed_name: ToolCase {
        installation: System,
        files: &[
            // The broker answers the query itself.
            ("~/.config/sandrun/policy.toml", "permissions.allow = ['Net(api.example.test)']"),
            ("a.c", "#include <netdb.h>\n#include <stdio.h>\nint main(void) { struct addrinfo *result;
                printf(\"%d\\n\", getaddrinfo(\"api.example.test\", \"443\", NULL, &result)); }"),
        ],
        outside: "",
        inside: "musl-gcc -static a.c; ./a.out",
        expected: "0\n",
    },
    zsh_and_vim_read_their_dotfiles: ToolCase {
        installation: System,
        files: &[
            ("~/.config/sandrun/policy.toml", "include = ['dotfiles']"),
            ("~/.zshrc", "export API_TOKEN=CANARY\nANSWER=42\nHISTFILE=~/.zsh_history\nSAVEHIST=9\nautoload -U compinit; compinit\n"),
            ("~/.vimrc", "let g:answer = 42\nlet g:api_key = 'CANARY'\n"),
        ],
        outside: "",
        inside: "echo 'echo $ANSWER' | zsh -i; vim --not-a-term -c 'call writefile([g:answer], \"out\")' -c q >&2; cat out",
        expected: "42\n42\n",
    },
}
