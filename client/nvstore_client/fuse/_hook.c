/* Stands between pyfuse3 and libfuse, so that Python sees each request from the kernel first.
 *
 * Loaded with RTLD_GLOBAL before pyfuse3, this module's two fuse_session_* functions take the
 * place of libfuse's. Every libfuse 3 has them, with these signatures. pyfuse3 calls both with
 * the GIL held, one straight after the other, so one buffer serves all requests.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/fuse.h>
#include <sched.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* struct fuse_buf, with room for the fields that later releases append. */
struct request_buffer {
    size_t size;
    int flags;
    void *mem;
    char later_fields[64];
};

static void (*real_process)(void *session, const struct request_buffer *buffer);
static int (*real_fd)(void *session);
static PyObject *receiver;
static Py_buffer memory;
static void *current_session;
static size_t received_size;

static void hand_to_libfuse(size_t size)
{
    struct request_buffer buffer = {.size = size, .mem = memory.buf};
    real_process(current_session, &buffer);
}

EXPORTED int fuse_session_receive_buf(void *session, void *unused)
{
    if (!receiver)
        return -ENOSYS;
    current_session = session;
    PyObject *result = PyObject_CallFunction(receiver, "i", real_fd(session));
    long size = result ? PyLong_AsLong(result) : -1;
    Py_XDECREF(result);
    if (PyErr_Occurred()) {
        PyErr_WriteUnraisable(receiver);
        return -EIO;
    }
    received_size = size > 0 ? (size_t)size : 0;
    return (int)size;
}

EXPORTED void fuse_session_process_buf(void *session, const void *unused)
{
    hand_to_libfuse(received_size);
}

static PyObject *install(PyObject *module, PyObject *args)
{
    PyObject *path, *callable;
    if (!PyArg_ParseTuple(args, "O&w*O", PyUnicode_FSConverter, &path, &memory, &callable))
        return NULL;
    /* A handle searches its own object and what that links to, and so not this module. */
    void *pyfuse3 = dlopen(PyBytes_AS_STRING(path), RTLD_NOW | RTLD_NOLOAD);
    Py_DECREF(path);
    if (pyfuse3) {
        real_process = dlsym(pyfuse3, "fuse_session_process_buf");
        real_fd = dlsym(pyfuse3, "fuse_session_fd");
    }
    if (!real_process || !real_fd)
        return PyErr_Format(PyExc_OSError, "cannot find libfuse behind pyfuse3");
    Py_XSETREF(receiver, Py_NewRef(callable));
    Py_RETURN_NONE;
}

static PyObject *process(PyObject *module, PyObject *size)
{
    size_t bytes = PyLong_AsSize_t(size);
    if (PyErr_Occurred())
        return NULL;
    if (!current_session || bytes > (size_t)memory.len)
        return PyErr_Format(PyExc_ValueError, "no request of that size has been received");
    hand_to_libfuse(bytes);
    Py_RETURN_NONE;
}

static double monotonic(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Returns 1 if the request was answered from `canned`, 0 if it was not, and -1 on an error. */
static int answer_canned(int fd, PyObject *canned, size_t size)
{
    const struct fuse_in_header *in = memory.buf;
    size_t body_size = size - sizeof *in;
    int by_name = in->opcode == FUSE_LOOKUP;
    char key[sizeof in->opcode + sizeof in->nodeid + NAME_MAX + 1];
    size_t key_size = sizeof in->opcode + sizeof in->nodeid;
    if (by_name && body_size > NAME_MAX + 1)
        return 0;
    memcpy(key, &in->opcode, sizeof in->opcode);
    memcpy(key + sizeof in->opcode, &in->nodeid, sizeof in->nodeid);
    if (by_name) {
        memcpy(key + key_size, in + 1, body_size);
        key_size += body_size;
    }
    PyObject *key_object = PyBytes_FromStringAndSize(key, (Py_ssize_t)key_size);
    if (!key_object)
        return -1;
    PyObject *found = PyDict_GetItemWithError(canned, key_object);
    Py_DECREF(key_object);
    if (!found)
        return PyErr_Occurred() ? -1 : 0;
    struct fuse_out_header out = {.len = sizeof out, .unique = in->unique};
    struct iovec parts[2] = {{&out, sizeof out}, {NULL, 0}};
    if (PyBytes_Check(found)) {
        parts[1] = (struct iovec){PyBytes_AS_STRING(found), (size_t)PyBytes_GET_SIZE(found)};
        out.len += (uint32_t)parts[1].iov_len;
    } else if ((out.error = -(int)PyLong_AsLong(found)) > 0) {
        return -1;
    }
    if (writev(fd, parts, 2) < 0 && errno != ENOENT) { /* ENOENT: nobody waits any more. */
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    return 1;
}

static PyObject *take(PyObject *module, PyObject *args)
{
    int fd;
    PyObject *canned;
    double canned_until, linger_s, turn_end;
    if (!PyArg_ParseTuple(args, "iO!ddd", &fd, &PyDict_Type, &canned, &canned_until, &linger_s,
                          &turn_end))
        return NULL;
    double give_up_at = monotonic() + linger_s;
    for (;;) {
        ssize_t size = read(fd, memory.buf, (size_t)memory.len);
        if (size < 0 && errno != EAGAIN && errno != ENOENT && errno != EINTR)
            return PyErr_SetFromErrno(PyExc_OSError);
        double now = monotonic();
        if (size < (ssize_t)sizeof(struct fuse_in_header)) {
            if (now >= give_up_at)
                return PyLong_FromLong(0);
            sched_yield(); /* The caller may be waiting for this very core. */
            continue;
        }
        int answered = now < canned_until ? answer_canned(fd, canned, (size_t)size) : 0;
        if (answered <= 0)
            return answered ? NULL : PyLong_FromSsize_t(size);
        if (now >= turn_end)
            return PyLong_FromLong(-1);
        give_up_at = now + linger_s;
    }
}

static PyMethodDef methods[] = {
    {"install", install, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {"process", process, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_hook", NULL, 0, methods};

PyMODINIT_FUNC PyInit__hook(void)
{
    return PyModuleDef_Init(&definition);
}
