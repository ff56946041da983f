"""The archives of `make release`, unpacked far from where they were built."""

import os
import re
import tarfile
from pathlib import Path

import pytest
from consumers import (
    CHECKOUT,
    SOURCES,
    assert_runs,
    build_with_cmake,
    needed_libraries,
    output_of,
)

BUILD = Path(os.environ.get("FASTBEV_TEST_RELEASE", ""))
PARTS = ("shared", "static", "headers", "debug")
TARGETS = {"shared": "fastbev::fastbev", "static": "fastbev::static"}
VERSION = re.search(r'^version = "(.*)"', (CHECKOUT / "pyproject.toml").read_text(), re.M)[1]
MAJOR, MINOR, _ = map(int, VERSION.split("."))

pytestmark = pytest.mark.skipif(
    "FASTBEV_TEST_RELEASE" not in os.environ, reason="needs a CUDA build: run make test-release"
)


def archive(part):
    (path,) = (BUILD / "archives").glob(f"*-{part}.tar.gz")
    return path


def unpack(folder, *parts):
    for part in parts:
        output_of("tar", "--extract", "--file", archive(part), "--directory", folder)
    (unpacked,) = folder.iterdir()
    return unpacked.rename(folder / "moved")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"), *PARTS)


@pytest.fixture
def library(prefix):
    return (prefix / "lib/libfastbev.so").resolve()


def headers(prefix):
    text = "".join(path.read_text() for path in (prefix / "include").glob("*.h"))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


@pytest.mark.parametrize("language", SOURCES)
def test_find_package(prefix, tmp_path, language):
    options = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DREQUEST={MAJOR}.{MINOR}"
    shared, static = build_with_cmake(tmp_path, language, TARGETS.values(), *options)
    assert_runs(shared, language, shared=True)
    assert_runs(static, language, shared=False)


@pytest.mark.parametrize("part", TARGETS)
def test_find_package_with_one_library(tmp_path, part):
    found = f"-DCMAKE_PREFIX_PATH={unpack(tmp_path, part, 'headers')}"
    (program,) = build_with_cmake(tmp_path / "build", "C", [TARGETS[part]], found)
    assert_runs(program, "C", shared=part == "shared")

    (other,) = TARGETS.keys() - {part}
    with pytest.raises(AssertionError, match=f"'{other}' is not installed"):
        build_with_cmake(tmp_path / "build", "C", [], f"-DREQUEST=COMPONENTS;{other}")


def test_a_later_version_is_not_found(prefix, tmp_path):
    options = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DREQUEST={MAJOR}.{MINOR + 1}"
    with pytest.raises(AssertionError, match=f"version: {VERSION}"):
        build_with_cmake(tmp_path, "C", [], *options)


@pytest.mark.parametrize("part", TARGETS)
@pytest.mark.parametrize("language", SOURCES)
def test_pkg_config(tmp_path, language, part):
    lib = unpack(tmp_path, part, "headers") / "lib"
    query = ["pkg-config", "--cflags", "--libs", f"fastbev = {VERSION}"]
    query += ["--static"] if part == "static" else []
    flags = output_of(*query, PKG_CONFIG_PATH=str(lib / "pkgconfig")).split()
    compiler = {"C": ["cc"], "CXX": ["c++", "-std=c++17"]}[language]
    output_of(*compiler, SOURCES[language], *flags, f"-Wl,-rpath,{lib}", cwd=tmp_path)
    assert_runs(tmp_path / "a.out", language, shared=part == "shared")


def test_the_exports_are_what_the_headers_declare(prefix, library):
    declared = set(re.findall(r"\b(fastbev_\w+)\((?!\*)", headers(prefix)))
    listing = output_of("nm", "--dynamic", "--defined-only", library)
    assert {line.split()[-1] for line in listing.splitlines()} == declared


def test_the_static_library_defines_no_foreign_name(prefix):
    listing = output_of("nm", "--extern-only", "--defined-only", prefix / "lib/libfastbev.a")
    strong = re.findall(r"^\w+ [BDRT] (.*)", listing, re.M)
    assert "fastbev_version" in strong
    assert [name for name in strong if "fastbev" not in name] == []


def test_the_soname_is_the_abi_version(prefix, library):
    soname = "libfastbev.so." + re.search(r"#define FASTBEV_ABI_VERSION (\d+)", headers(prefix))[1]
    assert f"soname: [{soname}]" in output_of("readelf", "--dynamic", library)
    assert (prefix / "lib" / soname).resolve() == library


def test_the_library_is_small_and_needs_no_driver(library):
    sections = output_of("readelf", "--sections", "--wide", library)
    assert ".nv_fatbin" in sections
    assert not re.search(r"\.symtab|\.debug_", sections)
    assert library.stat().st_size < 10_000_000
    system = r"(libstdc\+\+|libgcc_s|libc|libm|libdl|librt|libpthread|ld-linux.*)\.so\.\d"
    assert [name for name in needed_libraries(library) if not re.fullmatch(system, name)] == []


def test_the_library_is_hardened(library):
    listing = output_of("readelf", "--dynamic", "--segments", "--dyn-syms", "--wide", library)
    assert "GNU_RELRO" in listing
    assert "BIND_NOW" in listing
    assert re.search(r"GNU_STACK.* RW ", listing)
    assert not re.search("RPATH|RUNPATH|TEXTREL", listing)
    # In the static library, these cannot have come with the CUDA runtime.
    calls = output_of("nm", "--undefined-only", library.with_name("libfastbev.a"))
    assert "__stack_chk_fail" in calls
    assert re.search(r"__\w+_chk$", calls, re.M)


def test_the_debug_link_leads_to_source_lines(library):
    address = re.search(r"(\w+) T fastbev_version", output_of("nm", "--dynamic", library))[1]
    assert re.search(
        r"fastbev/native/src/.*\.cpp:[1-9]", output_of("addr2line", "-e", library, address)
    )
    assert ".debug_" not in output_of("readelf", "--sections", library.with_name("libfastbev.a"))


@pytest.mark.parametrize("part", PARTS)
def test_no_archive_names_a_folder_of_the_build(part):
    source = re.search(r"fastbev_SOURCE_DIR:STATIC=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    with tarfile.open(archive(part)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            content = files.extractfile(member).read()
            named = [folder for folder in (source, BUILD) if f"{folder}/".encode() in content]
            assert not named, member.name


def test_the_checksums_cover_every_archive():
    (sums,) = (BUILD / "archives").glob("*.sha256")
    assert output_of("sha256sum", "--check", sums, cwd=sums.parent).count(": OK") == len(PARTS)
