/* Many reads of one descriptor in flight at once, through Linux AIO, which containers allow. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <linux/aio_abi.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#define DEPTH 128

static PyObject *new_context(PyObject *module, PyObject *unused)
{
    aio_context_t context = 0;
    if (syscall(SYS_io_setup, (long)DEPTH, &context))
        return PyErr_SetFromErrno(PyExc_OSError);
    return PyLong_FromUnsignedLong(context);
}

/* Returns only once the kernel is done with every buffer. */
static int run(aio_context_t context, struct iocb **requests, long count)
{
    struct io_event events[DEPTH];
    long left = syscall(SYS_io_submit, context, count, requests);
    int whole = left == count;
    while (left > 0) {
        long done = syscall(SYS_io_getevents, context, left, left, events, NULL);
        if (done < 0 && errno != EINTR) {
            syscall(SYS_io_destroy, context); /* It waits for what is in flight. */
            return 0;
        }
        for (long i = 0; i < done; i++, left--)
            whole &= events[i].res == (int64_t)events[i].data;
    }
    return whole;
}

static PyObject *read_all(PyObject *module, PyObject *args)
{
    unsigned long context;
    int fd, whole = 0;
    PyObject *reads;
    if (!PyArg_ParseTuple(args, "kiO!", &context, &fd, &PyList_Type, &reads))
        return NULL;
    Py_ssize_t held = 0, count = PyList_GET_SIZE(reads);
    if (count > DEPTH)
        return PyErr_Format(PyExc_ValueError, "at most %d reads fit a context", DEPTH);
    Py_buffer views[DEPTH];
    struct iocb blocks[DEPTH], *requests[DEPTH];
    for (; held < count; held++) {
        long long offset;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(reads, held), "Lw*", &offset, &views[held]))
            break;
        blocks[held] = (struct iocb){
            .aio_data = (uint64_t)views[held].len,
            .aio_lio_opcode = IOCB_CMD_PREAD,
            .aio_fildes = (uint32_t)fd,
            .aio_buf = (uintptr_t)views[held].buf,
            .aio_nbytes = (uint64_t)views[held].len,
            .aio_offset = offset,
        };
        requests[held] = &blocks[held];
    }
    if (held == count) {
        Py_BEGIN_ALLOW_THREADS
        whole = run(context, requests, count);
        Py_END_ALLOW_THREADS
    }
    while (held)
        PyBuffer_Release(&views[--held]);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(whole);
}

static PyMethodDef methods[] = {
    {"new_context", new_context, METH_NOARGS, NULL},
    {"read_all", read_all, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_aio", NULL, 0, methods};

PyMODINIT_FUNC PyInit__aio(void)
{
    return PyModuleDef_Init(&definition);
}
