//! Tests of Go workspaces and caches.

use crate::fixture::Fixture;

#[test]
fn ignored_workspace_is_copied_with_its_modules_redirected() {
    let fixture = Fixture::new();
    fixture.write_tracked_file("go.mod", "");
    fixture.write_tracked_file(".gitignore", "go.work\n");
    fixture.write_file(
        "source/go.work",
        "go 1.26\nuse .\nuse (\n\t../lib // comment\n\ttools\n)\nreplace a => ./a\nreplace b => c v1.0.0\n",
    );
    fixture.prepare_checkout();
    assert_eq!(fixture.get_redirected("GOWORK"), "@/root/.midwatch-setup/go.work");
    assert_eq!(
        fixture.read_file("root/.midwatch-setup/go.work"),
        "go 1.26\nuse \"@/root\"\nuse (\n\"@/lib\"\n\"@/root/tools\"\n)\nreplace a => \"@/root/a\"\nreplace b => c v1.0.0\n"
    );
}

#[test]
fn caches_move_only_when_confined() {
    let mut fixture = Fixture::new();
    fixture.write_tracked_file("go.mod", "");
    fixture.set_variable("GOPROXY", "off");
    assert_eq!(fixture.get_redirected("GOCACHE"), "");
    fixture.checkout.is_confined = true;
    assert_eq!(fixture.get_redirected("GOCACHE"), "@/root/.midwatch-setup/cache/go-build");
    assert_eq!(fixture.get_redirected("GOPROXY"), "file://@/home/go/pkg/mod/cache/download,off");
}
