defmodule EXLA.NIF do
  @moduledoc false
  # The functions of native/exla_nif/src/nifs. Call them through EXLA.Native.

  @on_load :load

  @functions [
    buffer_from_binary: 5,
    buffer_literal: 3,
    buffer_read: 5,
    buffer_copy: 4,
    buffer_deallocate: 1,
    buffer_live: 1,
    buffer_quantize: 5,
    buffer_encoding: 1,
    infer: 3,
    eager: 6,
    client_open: 6,
    plugin_describe: 2,
    client_register: 5,
    client_memory: 1,
    client_reset_peak: 1,
    reclaim: 1,
    driver_describe: 1,
    shared_space: 0,
    export_local: 3,
    export_shared: 5,
    export_release: 1,
    import_issued: 5,
    import_foreign: 5,
    import_shared: 4,
    dlpack_export: 4,
    dlpack_import: 5,
    dlpack_stream: 2,
    slot_new: 4,
    slot_write: 3,
    slot_handle: 1,
    slot_attachable: 1,
    container_create: 5,
    container_write: 5,
    container_seal: 4,
    container_release: 2,
    container_open: 4,
    file_create: 4,
    file_write: 4,
    file_close: 3,
    checkpoint_map: 3,
    gguf_map: 3,
    name_open: 5,
    name_current: 1,
    name_unpublish: 1,
    name_list: 0,
    name_claim: 2,
    name_follow: 2,
    lock_release: 1,
    group_join: 3,
    group_leave: 1,
    group_call: 5,
    source_from_graph: 6,
    source_from_text: 3,
    source_text: 2,
    source_lowered: 3,
    digest: 1,
    program_compile: 6,
    program_report: 1,
    program_listing: 2,
    program_dump: 2,
    program_load: 3,
    program_size: 2,
    program_run: 4,
    program_start: 6,
    program_start_sharded: 4,
    run_answer: 2,
    run_abandon: 2,
    run_abandon_all: 1,
    run_detach: 2,
    run_watch_failures: 1,
    run_report: 1,
    run_profile: 1,
    node_configure: 2,
    memory_limit: 1,
    memory_held: 0,
    memory_trim_scheduler: 0,
    memory_trim_dirty: 0,
    memory_collection_due: 0,
    pad_new: 2,
    pad_open: 1,
    pad_export: 3,
    pad_read: 3,
    pad_attempt: 5,
    pad_watch: 4,
    # Only tests count the waiters.
    pad_waiting: 1,
    pad_handle: 2,
    watch_cancel: 1,
    barrier_new: 2,
    barrier_export: 3,
    barrier_join: 3,
    barrier_attempt: 2,
    barrier_watch: 2
  ]

  for {name, arity} <- @functions do
    @spec unquote(name)(unquote_splicing(List.duplicate(quote(do: term), arity))) :: term
    def unquote(name)(unquote_splicing(List.duplicate(Macro.var(:_, nil), arity))) do
      :erlang.nif_error(:not_loaded)
    end
  end

  defp load do
    path = :filename.join(:code.priv_dir(:exla), ~c"libexla_nif")

    with {:error, {reason, message}} <- :erlang.load_nif(path, 0) do
      {:error, {reason, List.to_string(message)}}
    end
  end
end
